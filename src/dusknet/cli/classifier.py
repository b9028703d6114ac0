"""The commands that run a classifier on images, lists and video."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from torch import Tensor

from dusknet.cli.inputs import (
    ModelFlags,
    open_engine,
    open_network,
    parse_layer_number,
    read_given_images,
    report_time,
)
from dusknet.data.datasets import read_classified_images
from dusknet.data.resize import to_input
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_entries, read_names, select_images
from dusknet.formats.results import format_accuracy
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.inference import classifier
from dusknet.inference.classifier import Classifier, count_classes, take_top_k
from dusknet.model.dialect import PJREDDIE
from dusknet.model.layers.weighted import Normalization
from dusknet.model.network import Network
from dusknet.tasks.classifier import accumulate_accuracy
from dusknet.training.signals import DeferredSignals
from dusknet.viz.draw import draw_caption

_THREATS = 0.0, 0.6, 1.0  # of the three classes
_SMOOTHING = 0.2


class ClassifierProject(NamedTuple):
    data: DataFile
    net: Network
    classifier: Classifier
    top: int

    def names(self) -> list[str]:
        return read_names(self.data.file("names", "labels"), self.classifier.classes)

    def lines(self, probabilities: Tensor, names: list[str]) -> list[str]:
        shape = "{1:.2%}: {0}" if self.net.dialect == PJREDDIE else "{0}: {1:f}"
        return [shape.format(names[kind], p) for kind, p in take_top_k(probabilities, self.top)]


def open_classifier(
    data: str, cfg: str, weights: str | None, t: int | None, flags: ModelFlags
) -> ClassifierProject:
    data_file, net = DataFile(data), open_network(cfg, weights, flags.get("dialect"))
    top = min(t or data_file.options.top or 1, count_classes(net))
    return ClassifierProject(data_file, net, Classifier(open_engine(net, flags)), top)


def predict(
    data: str,
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    t: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_classifier(data, cfg, weights, t, model)
    names, classifier = project.names(), project.classifier
    for name, _, pixels in read_given_images(image):
        with report_time(name):
            (probabilities,) = classifier.probabilities([pixels], classifier.usual_views)
        print(*project.lines(probabilities, names), sep="\n")


def classify(cfg: str, weights: str, image: str | None = None, *, t: int = 5, **flags: Any) -> None:
    predict("cfg/imagenet1k.data", cfg, weights, image, t=t, **flags)


def try_layer(
    data: str,
    cfg: str,
    weights: str,
    image: str,
    layer: str,
    *,
    t: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_classifier(data, cfg, weights, t, model)
    net, classifier, names = project.net, project.classifier, project.names()
    index, s = parse_layer_number(layer, net), net.settings
    engine = open_engine(net, model, [index]).for_still_images()
    name, _, pixels = next(read_given_images(image))
    for norm in net.layers[index].modules():
        if isinstance(norm, Normalization):
            for row in zip(norm.mean, norm.variance, norm.scale.detach(), strict=True):
                print(*(f"{value:f}" for value in row))
    (x,) = classifier.usual_views(to_input(pixels, s.channels, engine.device), (s.width, s.height))
    print(*(f"{value:f}" for value in engine(x)[0].flatten().tolist()), sep="\n")
    with report_time(name):
        (probabilities,) = classifier.probabilities([pixels], classifier.usual_views)
    print(*project.lines(probabilities, names), sep="\n")


def _validate(
    shown: classifier.Views,
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    t: int | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_classifier(data, cfg, weights, t, model)
    labels = read_names(project.data.file("labels", "names"), project.classifier.classes)
    images = read_classified_images(project.data.validation_list(), labels)
    for so_far in accumulate_accuracy(project.classifier, images, project.top, shown):
        print(format_accuracy(so_far))


valid = partial(_validate, classifier.crop_centre)


valid_stretched = partial(_validate, classifier.stretch)


valid_ten_crops = partial(_validate, classifier.crop_ten)


valid_whole = partial(_validate, classifier.scale_to_cover)


valid_many_scales = partial(_validate, classifier.scale_five_ways)


def test(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    for path, probabilities in _classify_list(project, classifier.stretch):
        values = [] if probabilities is None else probabilities.tolist()
        print(path, *(f"{value:g}" for value in values), sep="\t")


def label(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    names = project.names()
    for _, probabilities in _classify_list(project, classifier.crop_centre):
        print("" if probabilities is None else names[int(probabilities.argmax())])


def _classify_list(
    project: ClassifierProject, shown: classifier.Views
) -> Iterator[tuple[Path, Tensor | None]]:
    """Yield a result for every entry of the `test` list, so that the output lines up with it.

    The probabilities are None for an image that is missing or cannot be decoded.
    """
    listing = project.data.file("test")
    entries = read_entries(listing)
    images, remaining = select_images(entries, listing), iter(entries)
    for index, probabilities in project.classifier.scan([each.image for each in images], shown):
        while (entry := next(remaining)) != images[index]:
            yield entry.image, None
        yield entry.image, probabilities
    yield from ((entry.image, None) for entry in remaining)


def _watch(
    gauged: bool,
    data: str,
    cfg: str,
    weights: str | None = None,
    video: str | None = None,
    *,
    t: int | None = None,
    c: int = 0,
    out_filename: str | None = None,
    **model: Unpack[ModelFlags],
) -> None:
    project = open_classifier(data, cfg, weights, t, model)
    names, classifier, threat = project.names(), project.classifier, 0.0
    if gauged and classifier.classes != len(_THREATS):
        raise DusknetError(f"has {classifier.classes} classes, but the gauge needs three", cfg)
    with (
        DeferredSignals() as interrupts,
        closing(VideoReader(video or c)) as frames,
        VideoWriter(out_filename or "", frames.frames_a_second) as writer,
    ):
        for number, frame in frames.read_numbered():
            (probabilities,) = classifier.probabilities([frame], classifier.usual_views)
            lines = project.lines(probabilities, names)
            if gauged:
                now = float(probabilities @ probabilities.new_tensor(_THREATS))
                threat += _SMOOTHING * (now - threat)
                lines.append(f"threat: {threat:f}")
            print(f"Frame {number}:", *lines, sep="\n", flush=True)
            if out_filename:
                writer.write(draw_caption(frame, lines, threat if gauged else None))
            if interrupts.heard:
                interrupts.obey(quietly=False)


demo, threat = partial(_watch, False), partial(_watch, True)
