"""Results in the forms that other programs parse: Darknet's lines and JSON, VOC and COCO."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

import numpy as np

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.files import write_atomically, write_text
from dusknet.formats.overwrite import DistinctPaths, check_replaceable

if TYPE_CHECKING:
    from dusknet.metrics.accuracy import Accuracy
    from dusknet.metrics.detection import MapReport, Recall

# COCO numbers its 80 classes from 1 to 90, leaving these out.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# These classes are spelled alike in all the common forms of coco.names.
_COCO_LANDMARKS = {0: "person", 22: "zebra", 79: "toothbrush"}
_UNFIT_FOR_NAMES = re.compile(r'[/\\:*?"<>|\t]')
Results = Iterable[tuple[int, Boxes]]
"""Each image's index in its list, and its detections."""


class JsonFrames:
    """Darknet's list of frames, written as they come. Those before an error or Ctrl-C are kept."""

    def __init__(self, path: str | None, names: list[str]) -> None:
        self._path, self._names, self._stack = path, names, ExitStack()
        self._file: BinaryIO | None = None
        if path is not None:
            check_replaceable(path)

    def add(self, number: int, found: Boxes, filename: str | None = None) -> None:
        if self._path is None:
            return
        named = {"filename": filename} if filename else {}
        frame = {"frame_id": number, **named, "objects": _objects(found, self._names)}
        text = json.dumps(frame, indent=1, ensure_ascii=False).encode(errors="backslashreplace")
        separator = b",\n" if self._file else b"[\n"
        self._file = self._file or self._stack.enter_context(write_atomically(self._path))
        try:
            self._file.write(separator + text)
        except OSError:
            self._file = None
            with self._stack:  # This discards the draft, which is no longer valid JSON.
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._file is not None:
                self._file.write(b"\n]\n")


def _objects(found: Boxes, names: list[str]) -> list[dict[str, object]]:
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
    images: Sequence[Path], results: Results, names: list[str], folder: Path, stem: str
) -> list[Path]:
    """One file a class: image, score, and corners in pixels counted from 1."""
    ids, files = _make_voc_ids(images), DistinctPaths()
    paths = [files.take(folder / f"{stem}{_UNFIT_FOR_NAMES.sub('_', n)[:60]}.txt") for n in names]
    lines: list[list[str]] = [[] for _ in names]
    for index, found in results:
        corners = np.clip(found.corners() + 1, 1, np.tile(found.image_size, 2))
        for kind, score, box in zip(found.classes, found.scores, corners, strict=True):
            numbers = " ".join(f"{number:f}" for number in (score, *box))
            lines[kind].append(f"{ids[index]} {numbers}\n")
    for path, rows in zip(paths, lines, strict=True):
        write_text(path, "".join(rows))
    return paths


def write_coco(images: Sequence[Path], results: Results, names: list[str], path: Path) -> None:
    """COCO's own classes get its category ids, and any others are numbered from 1."""
    ids = _parse_coco_ids(images)
    categories = _COCO_IDS if _are_coco_classes(names) else range(1, len(names) + 1)
    check_replaceable(path)
    with write_atomically(path) as file:
        separator = b"\n"
        file.write(b"[")
        for index, found in results:
            boxes = np.clip(found.corners(), 0, np.tile(found.image_size, 2))
            boxes[:, 2:] -= boxes[:, :2]
            for kind, score, box in zip(found.classes, found.scores, boxes, strict=True):
                entry = {
                    "image_id": ids[index],
                    "category_id": categories[kind],
                    "bbox": box.round(3).tolist(),
                    "score": round(float(score), 6),
                }
                file.write(separator + json.dumps(entry).encode())
                separator = b",\n"
        file.write(b"\n]\n")


def _make_voc_ids(images: Sequence[Path]) -> list[str]:
    """An image's id is its stem. Where stems repeat, it is the path from their common folder."""
    stems = Counter(image.stem for image in images)
    ambiguous = [image.absolute() for image in images if stems[image.stem] > 1]
    root = os.path.commonpath([image.parent for image in ambiguous]) if ambiguous else ""
    return [
        image.stem if stems[image.stem] == 1 else image.absolute().relative_to(root).as_posix()
        for image in images
    ]


def _parse_coco_ids(images: Sequence[Path]) -> list[int]:
    """The number that starts each name (000000000139.jpg) or ends it (COCO_val2014_139.jpg)."""
    owners: dict[int, Path] = {}
    for image in images:
        number = re.search(r"^\d+|\d+$", image.stem)
        if number is None:
            cause = "eval=coco needs the image's id at the start or end of its name"
            raise DusknetError(cause, image)
        if (owner := owners.setdefault(int(number[0]), image)) != image:
            cause = f"has the same id, {int(number[0])}, as {owner}; rename one, or use eval=voc"
            raise DusknetError(cause, image)
    return list(owners)


def _are_coco_classes(names: list[str]) -> bool:
    return len(names) == len(_COCO_IDS) and all(
        names[index].lower() == name for index, name in _COCO_LANDMARKS.items()
    )


def format_accuracy(accuracy: "Accuracy") -> str:
    figures = ", ".join(f"top {k}: {value:f}" for k, value in accuracy.by_k.items())
    return f"{accuracy.images - 1}: {figures}"


def format_detections(found: Boxes, names: list[str], with_boxes: bool) -> list[str]:
    """From left to right. A box's best class comes first."""
    corners = found.corners()
    lines = []
    for row in np.lexsort((found.box_ids, corners[:, 0])):
        line = f"{names[found.classes[row]]}: {found.scores[row]:.0%}"
        if with_boxes:
            left, top, right, bottom = corners[row]
            line += (
                f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   "
                f"width: {right - left:4.0f}   height: {bottom - top:4.0f})"
            )
        lines.append(line)
    return lines


def format_map(report: "MapReport") -> list[str]:
    o = report.options
    columns = report.names, report.average_precisions, report.true_positives, report.false_positives
    true, false = sum(report.true_positives), sum(report.false_positives)
    precision, recall = true / max(1, true + false), true / max(1, report.truths)
    f1 = 2 * true / max(1, true + false + report.truths)
    method = f"{o.points} Recall-points" if o.points else "Area-Under-Curve for each unique Recall"
    return [
        f" detections_count = {report.detections}, unique_truth_count = {report.truths}",
        *(
            f"class_id = {kind}, name = {name}, ap = {ap:.2%}   \t (TP = {tp}, FP = {fp}) "
            for kind, (name, ap, tp, fp) in enumerate(zip(*columns, strict=True))
        ),
        "",
        f" for conf_thresh = {o.thresh:.2f}, precision = {precision:.2f}, recall = {recall:.2f}, "
        f"F1-score = {f1:.2f} ",
        f" for conf_thresh = {o.thresh:.2f}, TP = {true}, FP = {false}, "
        f"FN = {report.truths - true}, average IoU = {100 * report.mean_iou:.2f} % ",
        "",
        f" IoU threshold = {100 * o.iou_thresh:.0f} %, used {method} ",
        f" mean average precision (mAP@{o.iou_thresh:.2f}) = {report.value:f}, "
        f"or {100 * report.value:.2f} % ",
    ]


def format_recall(recall: "Recall") -> str:
    truths = max(1, recall.truths)
    return (
        f"{recall.images - 1:5} {recall.covered:5} {recall.truths:5}\t"
        f"RPs/Img: {recall.proposals / recall.images:.2f}\t"
        f"IOU: {recall.iou_sum / truths:.2%}\tRecall:{recall.covered / truths:.2%}"
    )
