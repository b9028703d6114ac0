"""A classifier on a list of images: `classifier valid` in its forms, `test` and `label`."""

from functools import partial
from typing import Unpack

from dusknet.cli.classifying import open_classifier
from dusknet.cli.project import ModelFlags
from dusknet.console.lines import accuracy_line
from dusknet.data.class_labels import read_classified_images
from dusknet.formats.lists import read_image_list, read_names
from dusknet.tasks.classifier import views
from dusknet.tasks.classifier.scoring import running_accuracy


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
    for so_far in running_accuracy(project.classifier, images, project.top, shown):
        print(accuracy_line(so_far))


valid = partial(_validate, views.centre)
valid_stretched = partial(_validate, views.stretched)
valid_ten_crops = partial(_validate, views.ten_crops)
valid_whole = partial(_validate, views.whole)
valid_many_scales = partial(_validate, views.many_scales)


def test(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    paths = read_image_list(project.data.file("test"))
    for index, probabilities in project.classifier.scan(paths, views.stretched):
        print(paths[index], *(f"{value:g}" for value in probabilities.tolist()), sep="\t")


def label(data: str, cfg: str, weights: str | None = None, **model: Unpack[ModelFlags]) -> None:
    project = open_classifier(data, cfg, weights, None, model)
    names, paths = project.names(), read_image_list(project.data.file("test"))
    found = dict.fromkeys(range(len(paths)), "")  # an unreadable image keeps its line
    for index, probabilities in project.classifier.scan(paths, views.centre):
        found[index] = names[int(probabilities.argmax())]
    print(*found.values(), sep="\n")
