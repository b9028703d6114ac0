"""The commands that run a classifier on single images and on video."""

from functools import partial
from pathlib import Path
from typing import Any, Unpack

from torch import Tensor

from dusknet.api.model import Model
from dusknet.cli.inputs import (
    ModelFlags,
    load_model,
    parse_layer_number,
    read_given_images,
    report_time,
)
from dusknet.cli.video import process_video
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import Pixels, read_image
from dusknet.formats.lists import read_names
from dusknet.formats.reading import find_path
from dusknet.formats.video import VideoFrame
from dusknet.inference.classifier import take_top_k
from dusknet.inference.engine import Engine
from dusknet.model.dialect import PJREDDIE
from dusknet.model.layers.weighted import Normalization
from dusknet.viz.draw import draw_caption_on
from dusknet.viz.fonts import replace_undrawable

_THREAT_OF_EACH_CLASS = 0.0, 0.6, 1.0
_THREAT_SMOOTHING = 0.2


def predict(
    data: str,
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    t: int | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    model, top = _load_classifier(data, cfg, weights, t, flags)
    for name, _, pixels in read_given_images(image):
        _print_prediction(model, top, name, pixels)


def classify(cfg: str, weights: str, image: str | None = None, *, t: int = 5, **flags: Any) -> None:
    predict("cfg/imagenet1k.data", cfg, weights, image, t=t, **flags)


def inspect_layer(
    data: str,
    cfg: str,
    weights: str,
    image: str,
    layer: str,
    *,
    t: int | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    model, top = _load_classifier(data, cfg, weights, t, flags)
    net, classifier = model.engine.net, model.classifier
    index = parse_layer_number(layer, net)
    pixels = read_image(find_path(image, beside=Path()))
    for norm in net.layers[index].modules():
        if isinstance(norm, Normalization):
            for row in zip(norm.mean, norm.variance, norm.scale, strict=True):
                print(*(f"{value:f}" for value in row))
    up_to_layer = Engine(net, model.engine.target, [index]).for_still_images()
    (output,) = up_to_layer(*classifier.preprocess(pixels, classifier.default_views))
    print(*(f"{value:f}" for value in output.flatten().tolist()), sep="\n")
    _print_prediction(model, top, image, pixels)


def _classify_video(
    show_threat: bool,
    data: str,
    cfg: str,
    weights: str | None = None,
    video: str | None = None,
    *,
    t: int | None = None,
    c: int = 0,
    out_filename: str | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    model, top = _load_classifier(data, cfg, weights, t, flags)
    classifier, threat = model.classifier, 0.0
    if show_threat and classifier.classes != len(_THREAT_OF_EACH_CLASS):
        raise DusknetError(f"has {classifier.classes} classes, but the gauge needs three", cfg)

    def report(frame: VideoFrame, probabilities: Tensor) -> None:
        nonlocal threat
        lines, extra = _format_top_classes(model, probabilities, top), []
        if show_threat:
            latest = float(probabilities @ probabilities.new_tensor(_THREAT_OF_EACH_CLASS))
            threat += _THREAT_SMOOTHING * (latest - threat)
            extra.append(f"threat: {threat:f}")
        print(f"Frame {frame.number}:", *lines, *extra, sep="\n", flush=True)
        if out_filename:
            lines = _format_top_classes(model, probabilities, top, for_drawing=True) + extra
            draw_caption_on(frame.pixels, lines, threat if show_threat else None)

    process_video(video or c, classifier, classifier.default_views, report, out_filename)


demo = partial(_classify_video, False)
gauge_threat = partial(_classify_video, True)


def _load_classifier(
    data: str, cfg: str, weights: str | None, t: int | None, flags: ModelFlags
) -> tuple[Model, int]:
    """Return the model with its class names, and the number of classes to print."""
    project, model = DataFile(data), load_model(cfg, weights, flags)
    classes = model.classifier.classes
    model.names = read_names(project.find_file("names", "labels"), classes)
    return model, t or project.options.top or 1


def _print_prediction(model: Model, top: int, name: str, pixels: Pixels) -> None:
    with report_time(name):
        (probabilities,) = model.classifier.predict([pixels], model.classifier.default_views)
    print(*_format_top_classes(model, probabilities, top), sep="\n")


def _format_top_classes(
    model: Model, probabilities: Tensor, top: int, for_drawing: bool = False
) -> list[str]:
    line = "{p:.2%}: {name}" if model.engine.net.dialect == PJREDDIE else "{name}: {p:f}"
    names = model.names
    return [
        line.format(name=replace_undrawable(names[i], i) if for_drawing else names[i], p=p)
        for i, p in take_top_k(probabilities, top)
    ]
