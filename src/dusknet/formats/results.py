"""Detections for other programs: Darknet's JSON, and the Pascal VOC and COCO submission files."""

import json
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from dusknet.errors import DusknetError
from dusknet.formats.files import write_atomically, write_text
from dusknet.formats.found import Found

# COCO numbers its 80 classes from 1 to 90, leaving these out.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_UNFIT_FOR_NAMES = re.compile(r'[/\\:*?"<>|\t]')


class JsonFrames:
    """Darknet's list of frames, written as they come. Those before an error or Ctrl-C are kept."""

    def __init__(self, path: str | None, names: list[str]) -> None:
        self._path, self._names, self._stack = path, names, ExitStack()
        self._file: BinaryIO | None = None

    def add(self, number: int, found: Found, filename: str | None = None) -> None:
        if self._path is None:
            return
        separator = b"[\n" if self._file is None else b",\n"
        self._file = self._file or self._stack.enter_context(write_atomically(self._path))
        named = {"filename": filename} if filename else {}
        frame = {"frame_id": number, **named, "objects": _objects(found, self._names)}
        text = json.dumps(frame, indent=1, ensure_ascii=False)
        self._file.write(separator + text.encode(errors="backslashreplace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._file is not None:
                self._file.write(b"\n]\n")


def _objects(found: Found, names: list[str]) -> list[dict[str, object]]:
    keys = "center_x", "center_y", "width", "height"
    rows = zip(found.classes.tolist(), found.boxes.tolist(), found.scores.tolist(), strict=True)
    return [
        {
            "class_id": kind,
            "name": names[kind],
            "relative_coordinates": {k: round(v, 6) for k, v in zip(keys, box, strict=True)},
            "confidence": round(score, 6),
        }
        for kind, box, score in rows
    ]


def write_voc(
    results: Iterable[tuple[Path, Found]], names: list[str], folder: Path, stem: str
) -> list[Path]:
    """One file a class: image, score, and corners in pixels counted from 1."""
    paths = [folder / f"{stem}{_UNFIT_FOR_NAMES.sub('_', name)[:60]}.txt" for name in names]
    lines: dict[Path, list[str]] = {path: [] for path in paths}
    for image, found in results:
        corners = np.clip(found.corners() + 1, 1, np.tile(found.image_size, 2))
        for kind, score, box in zip(found.classes, found.scores, corners, strict=True):
            numbers = " ".join(f"{number:f}" for number in (score, *box))
            lines[paths[kind]].append(f"{image.stem} {numbers}\n")
    for path, rows in lines.items():
        write_text(path, "".join(rows))
    return list(lines)


def write_coco(results: Iterable[tuple[Path, Found]], classes: int, path: Path) -> None:
    categories = _COCO_IDS if classes <= len(_COCO_IDS) else range(1, classes + 1)
    with write_atomically(path) as file:
        separator = b"\n"
        file.write(b"[")
        for image, found in results:
            image_id = _coco_image_id(image)
            boxes = np.clip(found.corners(), 0, np.tile(found.image_size, 2))
            boxes[:, 2:] -= boxes[:, :2]
            for kind, score, box in zip(found.classes, found.scores, boxes, strict=True):
                entry = {
                    "image_id": image_id,
                    "category_id": categories[kind],
                    "bbox": box.round(3).tolist(),
                    "score": round(float(score), 6),
                }
                file.write(separator + json.dumps(entry).encode())
                separator = b",\n"
        file.write(b"\n]\n")


def _coco_image_id(image: Path) -> int:
    """The number that starts the name (000000000139.jpg) or ends it (COCO_val2014_139.jpg)."""
    number = re.search(r"^\d+|\d+$", image.stem)
    if number is None:
        raise DusknetError("eval=coco needs the image's id at the start or end of its name", image)
    return int(number[0])
