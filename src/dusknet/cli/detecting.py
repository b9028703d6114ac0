"""`detector test` and `detect`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader, TextIOWrapper, UnsupportedOperation
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

import numpy as np

from dusknet.cli.project import ModelFlags, open_project
from dusknet.console.lines import detection_lines
from dusknet.dialect import PJREDDIE
from dusknet.drawing import draw_detections
from dusknet.errors import DusknetError
from dusknet.formats.files import find_path, read_bytes, write_atomically, write_text
from dusknet.formats.found import Found
from dusknet.formats.images import read_image, write_image
from dusknet.formats.labels import label_path, write_labels
from dusknet.formats.results import json_objects
from dusknet.formats.text import unquote, wide_encoding
from dusknet.notices import log
from dusknet.tasks.detector.finding import Search

_NMS = 0.45
_PROMPT = "Enter Image Path: "


def test(
    data: str,
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    thresh: float | None = None,
    ext_output: bool = False,
    letter_box: bool = False,
    out: str | None = None,
    save_labels: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, **model)
    search = Search(
        project.dialect.detection_thresh if thresh is None else thresh, _NMS, letter_box
    )
    picture, json_file = "predictions.jpg", out
    if project.dialect is PJREDDIE and out:  # there, -out names the picture
        picture, json_file = f"{out}.jpg", None

    frames: list[dict[str, object]] = []
    unreadable = 0
    try:
        for name in [image] if image else _asked_for_paths():
            path = find_path(name, beside=Path())
            try:
                pixels = read_image(path)
            except DusknetError as error:
                if image:
                    raise
                log.warning(f"{error}; skipped")
                unreadable += 1
                continue
            start = perf_counter()
            (found,) = project.detector.find([pixels], search)
            print(f"{name}: Predicted in {1000 * (perf_counter() - start):f} milli-seconds.")
            shown = found.shown(project.names)
            for line in detection_lines(shown, project.names, ext_output):
                print(line)
            write_image(picture, draw_detections(pixels, shown, project.names))
            if json_file:
                objects = json_objects(shown, project.names)
                frames.append({"frame_id": len(frames) + 1, "filename": name, "objects": objects})
            if save_labels:
                _save_labels(label_path(path), found)
    finally:  # what was found before a Ctrl-C is kept
        if json_file and frames:
            write_text(json_file, json.dumps(frames, indent=1, ensure_ascii=False) + "\n")
    if unreadable:
        raise DusknetError(f"{unreadable} of the images could not be read")


def detect(cfg: str, weights: str, image: str | None = None, **flags: Any) -> None:
    if flags.get("dialect") != PJREDDIE.name:
        flags.setdefault("thresh", 0.24)
    test("cfg/coco.data", cfg, weights, image, **flags)


def _asked_for_paths() -> Iterator[str]:
    print(_PROMPT, end="", flush=True)
    if isinstance(sys.stdin, TextIOWrapper) and isinstance(sys.stdin.buffer, BufferedReader):
        with suppress(UnsupportedOperation):  # it has been read from
            encoding = wide_encoding(sys.stdin.buffer.peek())
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    for line in sys.stdin:
        if name := unquote(line.strip().removeprefix("\ufeff")):
            yield name
        print(_PROMPT, end="", flush=True)
    print()


def _save_labels(path: Path, found: Found) -> None:
    backup = path.with_suffix(".txt.bak")
    if path.exists() and not backup.exists():  # the first copy is the one that a person made
        with write_atomically(backup) as file:
            file.write(read_bytes(path))
    best = found.best_class_of_each_box()
    write_labels(path, np.column_stack([best.boxes, best.classes]).astype(np.float32))
