"""A classifier on a list of images: `classifier valid` in its forms, `test` and `label`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Unpack

from torch import Tensor

from dusknet.cli.classifying import ClassifierProject, open_classifier
from dusknet.cli.project import ModelFlags
from dusknet.console.lines import format_accuracy
from dusknet.data.class_labels import read_classified_images
from dusknet.formats.lists import read_entries, read_names, select_images
from dusknet.tasks.classifier import views
from dusknet.tasks.classifier.scoring import accumulate_accuracy


def _validate(
    shown: views.Views,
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


valid = partial(_validate, views.crop_centre)
valid_stretched = partial(_validate, views.stretch)
valid_ten_crops = partial(_validate, views.crop_ten)
valid_whole = partial(_validate, views.scale_to_cover)
valid_many_scales = partial(_validate, views.scale_five_ways)


def test(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    for path, probabilities in _classify_list(project, views.stretch):
        values = [] if probabilities is None else probabilities.tolist()
        print(path, *(f"{value:g}" for value in values), sep="\t")


def label(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    names = project.names()
    for _, probabilities in _classify_list(project, views.crop_centre):
        print("" if probabilities is None else names[int(probabilities.argmax())])


def _classify_list(
    project: ClassifierProject, shown: views.Views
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
