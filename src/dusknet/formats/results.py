"""Writing results for other programs to parse: Darknet's console output and JSON, VOC and COCO."""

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
from dusknet.formats.overwrite import DistinctPaths, check_replaceable, check_replaceable_by_json
from dusknet.formats.writing import write_atomically, write_text

if TYPE_CHECKING:
    from dusknet.metrics.accuracy import Accuracy
    from dusknet.metrics.detection import MapReport, Recall

# COCO numbers its 80 classes from 1 to 90, with gaps.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# These three names identify coco.names, because all common variants of that file agree on them.
_COCO_SAMPLE_NAMES = {0: "person", 22: "zebra", 79: "toothbrush"}
_ILLEGAL_IN_FILE_NAMES = re.compile(r'[/\\:*?"<>|\t]')
Results = Iterable[tuple[int, Boxes]]
"""Pairs of an image's index in the image list and that image's detections."""


class JsonFrames:
    """Writes Darknet's JSON frame by frame. The frames so far survive an error or Ctrl-C."""

    def __init__(self, path: str | None, names: list[str]) -> None:
        self._path, self._names = path, names
        self._stack = ExitStack()
        self._file: BinaryIO | None = None
        if path is not None:
            check_replaceable_by_json(path)

    def add(self, number: int, result: Boxes, filename: str | None = None) -> None:
        if self._path is None:
            return
        frame = describe_frame(number, result, self._names, filename)
        text = json.dumps(frame, indent=1, ensure_ascii=False).encode(errors="backslashreplace")
        separator = b",\n" if self._file else b"[\n"
        self._file = self._file or self._stack.enter_context(write_atomically(self._path))
        try:
            self._file.write(separator + text)
        except OSError:
            self._file = None
            with self._stack:  # Delete the temporary file, which is no longer valid JSON.
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._file is not None:
                self._file.write(b"\n]\n")


def describe_frame(
    number: int, result: Boxes, names: list[str], filename: str | None = None
) -> dict[str, object]:
    """Return one frame's record in Darknet's JSON."""
    named = {"filename": filename} if filename else {}
    return {"frame_id": number, **named, "objects": _describe_objects(result, names)}


def write_voc(
    images: Sequence[Path], results: Results, names: list[str], folder: Path, stem: str
) -> list[Path]:
    """Write a file per class, and return the paths. Lines hold image id, score, 1-based corners."""
    ids, files = _make_voc_ids(images), DistinctPaths()
    paths = [files.take(folder / f"{stem}{make_file_name(name)}.txt") for name in names]
    lines: list[list[str]] = [[] for _ in names]
    for index, result in results:
        corners = np.clip(result.to_corners() + 1, 1, np.tile(result.image_size, 2))
        for class_id, score, box in zip(result.classes, result.scores, corners, strict=True):
            numbers = " ".join(f"{number:f}" for number in (score, *box))
            lines[class_id].append(f"{ids[index]} {numbers}\n")
    for path, rows in zip(paths, lines, strict=True):
        write_text(path, "".join(rows))
    return paths


def write_coco(images: Sequence[Path], results: Results, names: list[str], path: Path) -> None:
    """Write COCO's results JSON. Category ids count from 1, unless the classes are COCO's own."""
    ids = _parse_coco_ids(images)
    is_coco = len(names) == len(_COCO_IDS) and all(
        names[index].lower() == name for index, name in _COCO_SAMPLE_NAMES.items()
    )
    categories = _COCO_IDS if is_coco else range(1, len(names) + 1)
    check_replaceable(path)
    with write_atomically(path) as file:
        separator = b"\n"
        file.write(b"[")
        for index, result in results:
            boxes = np.clip(result.to_corners(), 0, np.tile(result.image_size, 2))
            boxes[:, 2:] -= boxes[:, :2]
            for class_id, score, box in zip(result.classes, result.scores, boxes, strict=True):
                entry = {
                    "image_id": ids[index],
                    "category_id": categories[class_id],
                    "bbox": box.round(3).tolist(),
                    "score": round(float(score), 6),
                }
                file.write(separator + json.dumps(entry).encode())
                separator = b",\n"
        file.write(b"\n]\n")


def make_file_name(class_name: str) -> str:
    return _ILLEGAL_IN_FILE_NAMES.sub("_", class_name)[:60]


def format_accuracy(accuracy: "Accuracy") -> str:
    figures = ", ".join(f"top {k}: {value:f}" for k, value in accuracy.by_k.items())
    return f"{accuracy.images - 1}: {figures}"


def format_detections(result: Boxes, names: list[str], with_boxes: bool) -> list[str]:
    """Return a line for each detection, sorted by the box's left edge and then by best score."""
    corners = result.to_corners()
    lines = []
    for row in np.lexsort((result.box_ids, corners[:, 0])):
        line = f"{names[result.classes[row]]}: {result.scores[row]:.0%}"
        if with_boxes:
            left, top, right, bottom = corners[row]
            line += (
                f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   "
                f"width: {right - left:4.0f}   height: {bottom - top:4.0f})"
            )
        lines.append(line)
    return lines


def format_map(report: "MapReport") -> list[str]:
    thresh, iou_thresh = report.options.thresh, report.options.iou_thresh
    points = report.options.points
    columns = report.names, report.average_precisions, report.true_positives, report.false_positives
    true, false = sum(report.true_positives), sum(report.false_positives)
    precision, recall = true / max(1, true + false), true / max(1, report.truths)
    f1 = 2 * true / max(1, true + false + report.truths)
    method = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
    return [
        f" detections_count = {report.detections}, unique_truth_count = {report.truths}",
        *(
            f"class_id = {class_id}, name = {name}, ap = {ap:.2%}   \t (TP = {tp}, FP = {fp}) "
            for class_id, (name, ap, tp, fp) in enumerate(zip(*columns, strict=True))
        ),
        "",
        f" for conf_thresh = {thresh:.2f}, precision = {precision:.2f}, recall = {recall:.2f}, "
        f"F1-score = {f1:.2f} ",
        f" for conf_thresh = {thresh:.2f}, TP = {true}, FP = {false}, "
        f"FN = {report.truths - true}, average IoU = {100 * report.mean_iou:.2f} % ",
        "",
        f" IoU threshold = {100 * iou_thresh:.0f} %, used {method} ",
        f" mean average precision (mAP@{iou_thresh:.2f}) = {report.value:f}, "
        f"or {100 * report.value:.2f} % ",
    ]


def format_recall(recall: "Recall") -> str:
    truths = max(1, recall.truths)
    return (
        f"{recall.images - 1:5} {recall.covered:5} {recall.truths:5}\t"
        f"RPs/Img: {recall.proposals / recall.images:.2f}\t"
        f"IOU: {recall.iou_sum / truths:.2%}\tRecall:{recall.covered / truths:.2%}"
    )


def _describe_objects(result: Boxes, names: list[str]) -> list[dict[str, object]]:
    keys = "center_x", "center_y", "width", "height"
    columns = result.classes.tolist(), result.boxes.tolist(), result.scores.tolist()
    return [
        {
            "class_id": class_id,
            "name": names[class_id],
            "relative_coordinates": {k: round(v, 6) for k, v in zip(keys, box, strict=True)},
            "confidence": round(score, 6),
        }
        for class_id, box, score in zip(*columns, strict=True)
    ]


def _make_voc_ids(images: Sequence[Path]) -> list[str]:
    """Use each image's stem as its id. Images that share a stem use a relative path instead."""
    stems = Counter(image.stem for image in images)
    ambiguous = [image.absolute() for image in images if stems[image.stem] > 1]
    root = os.path.commonpath([image.parent for image in ambiguous]) if ambiguous else ""
    return [
        image.stem if stems[image.stem] == 1 else image.absolute().relative_to(root).as_posix()
        for image in images
    ]


def _parse_coco_ids(images: Sequence[Path]) -> list[int]:
    """Return each image's id: the number that starts or ends its stem, as in val2014_139.jpg."""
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
