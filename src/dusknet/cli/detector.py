"""The commands that run a detector: `test`, `demo`, `map`, `valid` and `recall`."""

import math
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

import numpy as np

from dusknet.cli.inputs import (
    ModelFlags,
    Pictures,
    open_engine,
    open_network,
    open_project,
    read_given_images,
    report_time,
)
from dusknet.data.prefetch import BackgroundWorker, read_ahead
from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.files import report_write_errors
from dusknet.formats.images import Pixels, write_image
from dusknet.formats.labels import find_label_path, write_labels
from dusknet.formats.lists import read_names
from dusknet.formats.overwrite import keep_copy
from dusknet.formats.results import JsonFrames, format_detections, format_map, format_recall
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.inference.detector import DEFAULT_NMS, DetectOptions, Detector, get_head_options
from dusknet.inference.stream import batch_images
from dusknet.metrics.coco import CocoAccumulator
from dusknet.metrics.detection import Confusion, MapOptions
from dusknet.model.dialect import PJREDDIE
from dusknet.model.layers.class_tree import TREE_THRESHOLD
from dusknet.tasks.detector import ValidationSet, write_submission
from dusknet.training.signals import DeferredSignals
from dusknet.viz.draw import draw_detections

_YOLOV1_NMS = 0.4
_PICTURES = "predictions"
_THINNEST_LABEL = 1e-4
_VOC_NAMES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_CURVES, _CONFUSION = "precision_recall.png", "confusion.png"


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


def demo(
    data: str,
    cfg: str,
    weights: str | None = None,
    video: str | None = None,
    *,
    thresh: float | None = None,
    hier: float = TREE_THRESHOLD,
    ext_output: bool = False,
    letter_box: bool = False,
    c: int = 0,
    s: int = 0,
    time_limit_sec: float = 0,
    out_filename: str | None = None,
    json_file_output: str | None = None,
    prefix: str | None = None,
    dontdraw_bbox: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    """One thread decodes, this one detects, and another draws and writes."""
    project = open_project(data, cfg, weights, hier, **model)
    thresh = project.dialect.detection_thresh if thresh is None else thresh
    search, names = DetectOptions(thresh, DEFAULT_NMS, letter_box), project.names

    def save(number: int, frame: Pixels, found: Boxes) -> None:
        picture = draw_detections(
            frame, found.take(np.arange(0)) if dontdraw_bbox else found, names
        )
        if out_filename:
            writer.write(np.asarray(picture))
        if prefix:
            write_image(f"{prefix}_{number:08}.jpg", picture)

    with DeferredSignals() as interrupts, ExitStack() as stack:
        reader = stack.enter_context(closing(VideoReader(video or c)))
        writer = stack.enter_context(
            VideoWriter(out_filename or "", reader.frames_a_second / (s + 1))
        )
        records = stack.enter_context(JsonFrames(json_file_output, names))
        behind = stack.enter_context(BackgroundWorker(project.detector.batch))
        numbered = islice(reader.read_numbered(), 0, None, s + 1)
        groups = batch_images(numbered, 1 if reader.live else project.detector.batch)
        start, done = perf_counter(), 0
        for group in stack.enter_context(closing(read_ahead(groups))):
            finds = project.detector.find([frame for _, frame in group], search)
            for (number, frame), found in zip(group, finds, strict=True):
                shown = found.shown(names)
                print(
                    f"\nFrame {number}\nObjects:",
                    *format_detections(shown, names, ext_output),
                    sep="\n",
                )
                records.add(number, shown)
                if out_filename or prefix:
                    behind.do(save, number, frame, shown)
            done += len(group)
            if interrupts.heard or perf_counter() - start > (time_limit_sec or math.inf):
                break
    if interrupts.heard:
        interrupts.obey(quietly=False)
    print(f"\nAVG_FPS:{done / (perf_counter() - start):.1f}")


def mean_average_precision(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    thresh: float = MapOptions.thresh,
    iou_thresh: float = MapOptions.iou_thresh,
    points: int = MapOptions.points,
    coco: bool = False,
    plots: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, **model)
    validation = ValidationSet(project.data, project.names)
    options = MapOptions(thresh, iou_thresh, points)
    names = project.names
    by_coco = CocoAccumulator(len(names)) if coco else None
    confusion = Confusion(len(names), options) if plots else None
    listeners = (each.add for each in (by_coco, confusion) if each)
    report = validation.mean_average_precision(project.detector, options, *listeners)
    print(*format_map(report), sep="\n")
    if by_coco:
        print(f"\n{by_coco.summary()}")
    if confusion:
        from dusknet.viz.plots import plot_confusion, plot_precision_recall

        plot_precision_recall(_CURVES, report.curves, names, report.average_precisions)
        plot_confusion(_CONFUSION, confusion.counts, names)
        print(f"\nWrote {_CURVES} and {_CONFUSION}")


def valid(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    out: str | None = None,
    letter_box: bool = False,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_project(data, cfg, weights, **model)
    search = DetectOptions(project.dialect.valid_thresh, project.dialect.valid_nms, letter_box)
    first, *others = write_submission(project.detector, project.data, project.names, search, out)
    print(f"Wrote {first}" + (f" and {len(others)} more" if others else ""))


def recall(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_project(data, cfg, weights, **model)
    for so_far in ValidationSet(project.data, project.names).accumulate_recall(project.detector):
        print(format_recall(so_far))
