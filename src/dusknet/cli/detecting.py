"""`detector test`, `detect` and `yolo test`."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dusknet.cli.project import ModelFlags, open_engine, open_network, open_project
from dusknet.cli.prompting import Pictures, read_given_images, report_time
from dusknet.console.lines import format_detections
from dusknet.dialect import PJREDDIE
from dusknet.drawing.boxes import draw_detections
from dusknet.errors import DusknetError
from dusknet.formats.files import report_write_errors
from dusknet.formats.found import Boxes
from dusknet.formats.labels import find_label_path, write_labels
from dusknet.formats.lists import read_names
from dusknet.formats.overwrite import keep_copy
from dusknet.formats.results import JsonFrames
from dusknet.layers.class_tree import TREE_THRESHOLD
from dusknet.tasks.detector.finding import DEFAULT_NMS, DetectOptions, Detector, get_head_options

_YOLOV1_NMS = 0.4
_PICTURES = "predictions"
_THINNEST_LABEL = 1e-4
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
    hier: float = TREE_THRESHOLD,
    ext_output: bool = False,
    letter_box: bool = False,
    out: str | None = None,
    save_labels: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, hier, **model)
    search = DetectOptions(
        project.dialect.detection_thresh if thresh is None else thresh, DEFAULT_NMS, letter_box
    )
    picture, json_file = None, out
    if project.dialect == PJREDDIE:  # There, -out names the picture.
        picture, json_file = out, None
    pictures = Pictures(picture or _PICTURES, image, named_by_user=bool(picture))
    labelled: dict[Path, Path] = {}

    with JsonFrames(json_file, project.names) as frames:
        for number, (name, path, pixels) in enumerate(read_given_images(image, pictures), 1):
            with report_time(name):
                (found,) = project.detector.find([pixels], search)
            shown = _print(found, project.names, ext_output)
            pictures.save(draw_detections(pixels, shown, project.names), path)
            frames.add(number, shown, name)
            if save_labels:
                _save_labels(path, shown, labelled)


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
    classes = get_head_options(net).classes
    known = list(_VOC_NAMES) if classes == len(_VOC_NAMES) else [*map(str, range(classes))]
    known = read_names(names, classes) if names else known
    detector = Detector(open_engine(net, model))
    pictures = Pictures(_PICTURES, image, named_by_user=False)
    for name, path, pixels in read_given_images(image, pictures):
        with report_time(name):
            (found,) = detector.find([pixels], DetectOptions(thresh, _YOLOV1_NMS))
        pictures.save(draw_detections(pixels, _print(found, known, ext_output), known), path)


def _print(found: Boxes, names: list[str], with_boxes: bool) -> Boxes:
    """Print the detections that `dont_show` does not hide, and return those."""
    shown = found.shown(names)
    for line in format_detections(shown, names, with_boxes):
        print(line)
    return shown


def _save_labels(image: Path, found: Boxes, labelled: dict[Path, Path]) -> None:
    """`labelled` maps each label file that has been written to its image."""
    path = find_label_path(image)
    if not (other := labelled.setdefault(path.resolve(), image)).samefile(image):
        raise DusknetError(f"would hold the labels of both {other} and {image}; rename one", path)
    best = found.best_class_of_each_box()
    # A label lies within the image, and has a size that survives rounding.
    low, high = np.hsplit((best.corners() / np.tile(best.image_size, 2)).clip(0, 1), 2)
    truth = np.column_stack([(low + high) / 2, high - low, best.classes]).astype(np.float32)
    if path.exists():
        with report_write_errors(path):
            keep_copy(path, path.with_suffix(".txt.bak"))
    write_labels(path, truth[(truth[:, 2:4] >= _THINNEST_LABEL).all(1)])
