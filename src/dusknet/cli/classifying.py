"""A classifier on single images: `classifier predict`, `classifier try` and `classify`."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from dusknet.cli.project import ModelFlags, open_engine, open_network, parse_layer_number
from dusknet.cli.prompting import read_given_images, report_time
from dusknet.data.fitting import to_input
from dusknet.dialect import PJREDDIE
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.layers.weighted import Normalization
from dusknet.network import Network
from dusknet.tasks.classifier.guessing import Classifier, count_classes, take_top_k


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
