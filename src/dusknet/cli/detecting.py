"""`detector test`, `detect` and `yolo test`."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dusknet.cli.project import (
    ModelFlags,
    open_engine,
    open_network,
    open_project,
    refuse_to_replace,
)
from dusknet.cli.prompting import PICTURES, given_images, is_folder, reporting_time
from dusknet.console.lines import detection_lines
from dusknet.dialect import PJREDDIE
from dusknet.drawing.boxes import draw_detections
from dusknet.formats.files import make_folder, read_bytes, write_atomically
from dusknet.formats.found import Found
from dusknet.formats.images import Pixels, write_image
from dusknet.formats.labels import label_path, write_labels
from dusknet.formats.lists import read_names
from dusknet.formats.results import JsonFrames
from dusknet.tasks.detector.finding import USUAL_NMS, Detector, Search, last_head

_YOLOV1_NMS = 0.4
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
        project.dialect.detection_thresh if thresh is None else thresh, USUAL_NMS, letter_box
    )
    picture, json_file = _PICTURE, out
    if project.dialect is PJREDDIE and out:  # there, -out names the picture
        picture, json_file = f"{out}.jpg", None

    refuse_to_replace(json_file or picture, data, cfg, weights, image if json_file else None)
    with JsonFrames(json_file, project.names) as frames:
        for number, (name, path, pixels) in enumerate(given_images(image), 1):
            with reporting_time(name):
                (found,) = project.detector.find([pixels], search)
            shown = _show(
                pixels, found, project.names, ext_output, _picture(path, image) or picture
            )
            frames.add(number, shown, name)
            if save_labels:
                _save_labels(label_path(path), found)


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
    for name, path, pixels in given_images(image):
        with reporting_time(name):
            (found,) = detector.find([pixels], Search(thresh, _YOLOV1_NMS))
        _show(pixels, found, known, ext_output, _picture(path, image) or _PICTURE)


def _picture(path: Path, argument: str | None) -> str | None:
    """Each image of a folder gets a picture of its own."""
    if not (argument and is_folder(argument)):
        return None
    name = path.relative_to(argument)
    picture = PICTURES / (name if name.suffix == ".jpg" else f"{name}.jpg")
    refuse_to_replace(str(picture), str(path))
    make_folder(picture.parent)
    return str(picture)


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
