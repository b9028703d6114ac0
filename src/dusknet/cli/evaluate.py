"""The commands that run a model over a data set, or over one of a project's lists of images."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from dusknet.api.evaluate import DetectorReport, warn_if_incomparable
from dusknet.api.model import Model
from dusknet.cli.inputs import (
    ModelFlags,
    load_detector,
    load_model,
    load_named_model,
    split_weights,
)
from dusknet.data.datasets import read_classified_images
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.formats.overwrite import check_replaceable_by_json, forget_input
from dusknet.formats.results import format_accuracy, format_map, format_recall
from dusknet.formats.writing import make_folder, write_text
from dusknet.formats.zoo import describe_model
from dusknet.inference import classifier as views
from dusknet.inference.detector import DetectOptions
from dusknet.log import replace_controls
from dusknet.metrics.coco import CocoAccumulator
from dusknet.metrics.detection import ConfusionMatrix, MapOptions
from dusknet.tasks.classifier import accumulate_accuracy, classify_list
from dusknet.tasks.detector import ValidationSet, write_submission
from dusknet.viz.plots import plot_confusion, plot_precision_recall
from dusknet.viz.report.page import check_replaceable_by_report

_CURVES, _CONFUSION, _REPORT = "precision_recall.png", "confusion.png", "report.html"
_SCORES_START = re.compile(rb'\{\s*"model": ".*",\s*"data": ".*",\s*"images": \d+,')
_SCORES_START_BYTES = 10_000  # This is room for the two paths.


def evaluate(
    path: str,
    *words: str | None,
    json: str | None = None,
    out: str | None = None,
    against: str | None = None,
    names: str | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    weights, data = split_weights(path, words, "DATA")
    model = load_named_model(path, weights, names, flags)
    models = [(weights or describe_model(path), model)]
    if against:
        models.append((against, rival := _load_other_model(against, path, names, flags)))
        if bool(rival.engine.net.heads) != bool(model.engine.net.heads):
            raise DusknetError("a detector cannot be compared with a classifier", against)
    page = _prepare_page(Path(out)) if out else None
    if json:
        _prepare_json(Path(json), page)

    reports: list[Any] = []
    for name, model in models:
        reports.append(report := replace(model.evaluate(data), model=name))
        print(f"{replace_controls(name)}\n{report}\n" if against else report)
    first, *other = reports
    if other and not page:  # Saving the page gives this warning too.
        warn_if_incomparable(first, *other)
    if json:
        _write_json(Path(json), first.to_json(*other))
    if page:
        first.save_html(page, *other)
        if isinstance(first, DetectorReport) and first.best_thresh and not other:
            print(f"The best F1 is {first.f1:.3f}, at -thresh {first.best_thresh:g}")
        print(f"Wrote {page}")


def _load_other_model(against: str, path: str, names: str | None, flags: ModelFlags) -> Model:
    """Load the model of -against. A weights file uses the cfg beside it, or else `path`."""
    file = Path(against)
    if _is_cfg(against):
        raise DusknetError("has no weights; give -against a model file or a weights file", against)
    if file.suffix.lower() not in (".weights", ".backup", ".packed"):
        return load_named_model(against, None, None, flags)
    if (beside := file.with_suffix(".cfg")).exists():
        return load_named_model(str(beside), against, names, flags)
    if not _is_cfg(path):
        raise DusknetError(f"needs its cfg beside it, as {beside}", against)
    return load_named_model(path, against, names, flags)


def _is_cfg(path: str) -> bool:
    return path.lower().endswith(".cfg")


def _prepare_page(out: Path) -> Path:
    """Return the report's path. Refuse one that cannot be written now, and not after scoring."""
    page = out if out.suffix.lower() == ".html" else out / _REPORT
    make_folder(page.parent)
    check_replaceable_by_report(page)
    return page


def _prepare_json(path: Path, page: Path | None) -> None:
    if path.is_dir():
        raise DusknetError("is a folder, but -json takes the name of a file", path)
    if page and path.resolve() == page.resolve():
        raise DusknetError("is where the report goes; give -json another name", path)
    if not path.exists():
        make_folder(path.parent)
    check_replaceable_by_json(path)


def _write_json(path: Path, text: str) -> None:
    # The search for labels opens every JSON file in the data's folder, and so earlier scores too.
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if _SCORES_START.match(file.read(_SCORES_START_BYTES)):
                forget_input(path)
    write_text(path, f"{text}\n")


def measure_map(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    thresh: float = MapOptions.thresh,
    iou_thresh: float = MapOptions.iou_thresh,
    points: int = MapOptions.points,
    coco: bool = False,
    plots: bool = False,
    **flags: Unpack[ModelFlags],
) -> None:
    model = load_detector(project := DataFile(data), cfg, weights, flags)
    names, options = model.names, MapOptions(thresh, iou_thresh, points)
    validation = ValidationSet(project, names)
    coco_metrics = CocoAccumulator(len(names)) if coco else None
    confusion = ConfusionMatrix(len(names), options) if plots else None
    listeners = (each.add for each in (coco_metrics, confusion) if each)
    report = validation.compute_map(model.detector, options, *listeners)
    print(*format_map(report), sep="\n")
    if coco_metrics:
        print(f"\n{coco_metrics.report().summarize()}")
    if confusion:
        plot_precision_recall(_CURVES, report.curves, names, report.average_precisions)
        plot_confusion(_CONFUSION, confusion.counts, names)
        print(f"\nWrote {_CURVES} and {_CONFUSION}")


def save_detections(
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    out: str | None = None,
    letter_box: bool = False,
    **flags: Unpack[ModelFlags],
) -> None:
    model = load_detector(project := DataFile(data), cfg, weights, flags)
    dialect = model.engine.net.dialect
    options = DetectOptions(dialect.valid_thresh, dialect.valid_nms, letter_box)
    first, *others = write_submission(model.detector, project, model.names, options, out)
    print(f"Wrote {first}" + (f" and {len(others)} more" if others else ""))


def measure_recall(
    data: str, cfg: str, weights: str | None = None, **flags: Unpack[ModelFlags]
) -> None:
    model = load_detector(project := DataFile(data), cfg, weights, flags)
    for so_far in ValidationSet(project, model.names).accumulate_recall(model.detector):
        print(format_recall(so_far))


def _measure_accuracy(
    make_views: views.Views,
    data: str,
    cfg: str,
    weights: str | None = None,
    *,
    t: int | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    project, classifier = DataFile(data), load_model(cfg, weights, flags).classifier
    labels = read_names(project.find_file("labels", "names"), classifier.classes)
    images = read_classified_images(project.find_valid_list(), labels)
    for so_far in accumulate_accuracy(
        classifier, images, t or project.options.top or 1, make_views
    ):
        print(format_accuracy(so_far))


validate_centres = partial(_measure_accuracy, views.crop_centre)
validate_stretched = partial(_measure_accuracy, views.stretch)
validate_ten_crops = partial(_measure_accuracy, views.crop_ten)
validate_whole = partial(_measure_accuracy, views.scale_to_cover)
validate_five_scales = partial(_measure_accuracy, views.scale_five_ways)


def print_probabilities(
    data: str, cfg: str, weights: str | None = None, **flags: Unpack[ModelFlags]
) -> None:
    project, classifier = DataFile(data), load_model(cfg, weights, flags).classifier
    for path, probabilities in classify_list(classifier, project.find_file("test"), views.stretch):
        values = [] if probabilities is None else probabilities.tolist()
        print(path, *(f"{value:g}" for value in values), sep="\t")


def print_labels(
    data: str, cfg: str, weights: str | None = None, **flags: Unpack[ModelFlags]
) -> None:
    project, classifier = DataFile(data), load_model(cfg, weights, flags).classifier
    names = read_names(project.find_file("names", "labels"), classifier.classes)
    for _, probabilities in classify_list(classifier, project.find_file("test"), views.crop_centre):
        print("" if probabilities is None else names[int(probabilities.argmax())])
