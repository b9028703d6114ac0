"""The commands that run a detector: `detector test` and `demo`, `detect` and `yolo test`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from PIL import Image

from dusknet.api.model import Model
from dusknet.cli.inputs import (
    ModelFlags,
    Pictures,
    load_detector,
    load_model,
    read_given_images,
    report_time,
)
from dusknet.cli.video import process_video
from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import write_image
from dusknet.formats.labels import find_label_path, write_labels
from dusknet.formats.lists import read_names
from dusknet.formats.results import JsonFrames, describe_frame, format_detections
from dusknet.formats.video import VideoFrame
from dusknet.formats.writing import keep_copy, report_write_errors
from dusknet.inference.detector import DetectOptions
from dusknet.model.dialect import PJREDDIE
from dusknet.model.layers.class_tree import TREE_THRESHOLD
from dusknet.viz.draw import draw_detections, draw_on

if TYPE_CHECKING:
    from dusknet.viz.live import LiveView

_YOLOV1_NMS = 0.4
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
    **flags: Unpack[ModelFlags],
) -> None:
    model = load_detector(DataFile(data), cfg, weights, flags)
    options = _make_options(model, thresh, hier, letter_box)
    if model.engine.net.dialect == PJREDDIE:
        # In pjreddie's Darknet, -out names the output picture instead of a JSON file.
        _detect_in_images(model, image, options, ext_output, save_labels, picture_name=out)
    else:
        _detect_in_images(model, image, options, ext_output, save_labels, json_file=out)


def detect(cfg: str, weights: str, image: str | None = None, **flags: Any) -> None:
    if flags.get("dialect") != PJREDDIE.name:
        flags.setdefault("thresh", 0.24)
    test("cfg/coco.data", cfg, weights, image, **flags)


def test_yolov1(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    thresh: float = 0.2,
    names: str | None = None,
    ext_output: bool = False,
    **flags: Unpack[ModelFlags],
) -> None:
    model = load_model(cfg, weights, flags)
    if names:
        model.names = read_names(names, model.detector.classes)
    elif model.detector.classes == len(_VOC_NAMES):
        model.names = list(_VOC_NAMES)
    _detect_in_images(model, image, DetectOptions(thresh, _YOLOV1_NMS), ext_output)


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
    mjpeg_port: int = 0,
    json_port: int = 0,
    host: str = "127.0.0.1",
    **flags: Unpack[ModelFlags],
) -> None:
    model = load_detector(DataFile(data), cfg, weights, flags)
    options = _make_options(model, thresh, hier, letter_box)

    def report(frame: VideoFrame, boxes: Boxes) -> None:
        visible = boxes.drop_hidden(model.names)
        lines = format_detections(visible, model.names, ext_output)
        print("\n".join([f"\nFrame {frame.number}\nObjects:", *lines]), flush=True)
        records.add(frame.number, visible)
        if (out_filename or prefix or picture_view) and not dontdraw_bbox:
            draw_on(frame.pixels, visible, model.names)
        if prefix:
            write_image(f"{prefix}_{frame.number:08}.jpg", Image.fromarray(frame.pixels))
        if picture_view or json_view:
            record = describe_frame(frame.number, visible, model.names)
            if picture_view:
                picture_view.publish(frame.pixels, record | {"time": frame.time})
            if json_view:
                json_view.publish(frame.pixels, record)

    with (
        _serve(host, mjpeg_port, as_json=False) as picture_view,
        _serve(host, json_port, as_json=True) as json_view,
        JsonFrames(json_file_output, model.names) as records,
    ):
        fps = process_video(
            video or c,
            model.detector,
            options,
            report,
            out_filename,
            overlap=model.device.type == "cuda",
            step=s + 1,
            time_limit=time_limit_sec,
        )
    print(f"\nAVG_FPS:{fps:.1f}")


def _serve(host: str, port: int, as_json: bool) -> AbstractContextManager["LiveView | None"]:
    """As in Darknet, a port of 0 or less serves nothing."""
    if port <= 0:
        return nullcontext()
    from dusknet.viz.live import LiveView

    view = LiveView(host, port, json_at_root=as_json)
    print(f"{'JSON' if as_json else 'Watch'} at {view.url}", file=sys.stderr, flush=True)
    return view


def _make_options(
    model: Model, thresh: float | None, hier: float, letter_box: bool
) -> DetectOptions:
    model.engine.net.check_tree_options(hier)
    default_thresh = model.engine.net.dialect.detection_thresh
    return DetectOptions(default_thresh if thresh is None else thresh, letter_box=letter_box)


def _detect_in_images(
    model: Model,
    source: str | None,
    options: DetectOptions,
    print_boxes: bool,
    save_labels: bool = False,
    json_file: str | None = None,
    picture_name: str | None = None,
) -> None:
    pictures = Pictures(picture_name or "predictions", source, named_by_user=bool(picture_name))
    labelled: dict[Path, Path] = {}
    with JsonFrames(json_file, model.names) as records:
        for number, (name, path, pixels) in enumerate(read_given_images(source, pictures), 1):
            with report_time(name):
                (boxes,) = model.detector.predict([pixels], options)
            visible = boxes.drop_hidden(model.names)
            for line in format_detections(visible, model.names, print_boxes):
                print(line)
            pictures.save(draw_detections(pixels, visible, model.names), path)
            records.add(number, visible, name)
            if save_labels:
                _save_labels(path, visible, labelled)


def _save_labels(image: Path, boxes: Boxes, labelled: dict[Path, Path]) -> None:
    """Write an image's label file. `labelled` maps each label file written to its image."""
    path = find_label_path(image)
    if not (other := labelled.setdefault(path.resolve(), image)).samefile(image):
        raise DusknetError(f"would hold the labels of both {other} and {image}; rename one", path)
    if path.exists():
        with report_write_errors(path):
            keep_copy(path, path.with_suffix(".txt.bak"))
    write_labels(path, boxes.to_truth())
