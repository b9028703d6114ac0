"""`detector test`, `detect` and `yolo test`."""

import json
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dusknet.cli.project import ModelFlags, open_engine, open_network, open_project
from dusknet.cli.prompting import given_images, reporting_time
from dusknet.console.lines import detection_lines
from dusknet.dialect import PJREDDIE
from dusknet.drawing.boxes import draw_detections
from dusknet.formats.files import read_bytes, write_atomically, write_text
from dusknet.formats.found import Found
from dusknet.formats.images import Pixels, write_image
from dusknet.formats.labels import label_path, write_labels
from dusknet.formats.lists import read_names
from dusknet.formats.results import json_objects
from dusknet.tasks.detector.finding import Detector, Search, last_head

_NMS, _YOLOV1_NMS = 0.45, 0.4
_PICTURE = "predictions.jpg"
_VOC_NAMES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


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
    picture, json_file = _PICTURE, out
    if project.dialect is PJREDDIE and out:  # there, -out names the picture
        picture, json_file = f"{out}.jpg", None

    frames: list[dict[str, object]] = []
    try:
        for name, path, pixels in given_images(image):
            with reporting_time(name):
                (found,) = project.detector.find([pixels], search)
            shown = _show(pixels, found, project.names, ext_output, picture)
            if json_file:
                objects = json_objects(shown, project.names)
                frames.append({"frame_id": len(frames) + 1, "filename": name, "objects": objects})
            if save_labels:
                _save_labels(label_path(path), found)
    finally:  # what was found before a Ctrl-C is kept
        if json_file and frames:
            write_text(json_file, json.dumps(frames, indent=1, ensure_ascii=False) + "\n")


def detect(cfg: str, weights: str, image: str | None = None, **flags: Any) -> None:
    if flags.get("dialect") != PJREDDIE.name:
        flags.setdefault("thresh", 0.24)
    test("cfg/coco.data", cfg, weights, image, **flags)


def yolo_test(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    thresh: float = 0.2,
    names: str | None = None,
    ext_output: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    net = open_network(cfg, weights, model.get("dialect"))
    classes = last_head(net).classes
    known = list(_VOC_NAMES) if classes == len(_VOC_NAMES) else [*map(str, range(classes))]
    known = read_names(names, classes) if names else known
    detector = Detector(open_engine(net, model))
    for name, _, pixels in given_images(image):
        with reporting_time(name):
            (found,) = detector.find([pixels], Search(thresh, _YOLOV1_NMS))
        _show(pixels, found, known, ext_output, _PICTURE)


def _show(pixels: Pixels, found: Found, names: list[str], with_boxes: bool, picture: str) -> Found:
    shown = found.shown(names)
    for line in detection_lines(shown, names, with_boxes):
        print(line)
    write_image(picture, draw_detections(pixels, shown, names))
    return shown


def _save_labels(path: Path, found: Found) -> None:
    backup = path.with_suffix(".txt.bak")
    if path.exists() and not backup.exists():  # the first copy is the one that a person made
        with write_atomically(backup) as file:
            file.write(read_bytes(path))
    best = found.best_class_of_each_box()
    write_labels(path, np.column_stack([best.boxes, best.classes]).astype(np.float32))
