"""Scoring a model on a user's data set, and the reports that `Model.evaluate` returns."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

import numpy as np
from numpy.typing import NDArray

from dusknet.data.datasets import normalize_name
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.writing import make_folder, write_atomically
from dusknet.inference.classifier import Classifier, take_top_k
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.stream import stream_files
from dusknet.log import log, warn_once
from dusknet.metrics.classification_errors import Answer, Answers, ClassificationErrors
from dusknet.metrics.coco import MAX_DETECTIONS
from dusknet.metrics.detection_errors import NO_CLASS, DetectionErrors, Matches
from dusknet.metrics.label_issues import LabelIssue, find_label_issues
from dusknet.project.dataset import Dataset, Task, read_dataset
from dusknet.project.split import hold_out, take_fingerprints
from dusknet.viz.report.classifier import render_classifier_report
from dusknet.viz.report.detector import render_detector_report
from dusknet.viz.report.page import Errors, Subject

# AP covers the whole precision-recall curve, so it needs the least confident detections too.
_LOWEST_SCORE = 0.001
_TOP_K, _NAMES_SHOWN = 5, 5

ClassIds = NDArray[np.int64]
"""The data set's class id for each of the model's classes, or `NO_CLASS`."""


@dataclass(frozen=True)
class _Report(ABC, Generic[Errors]):
    """What both reports share. Errors are analysed on first use, so training does not wait."""

    images: int
    model: str = field(default="model", kw_only=True, compare=False)
    data: str = field(default="data", kw_only=True, compare=False)
    _notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    _analyse: Callable[[], Errors] | None = field(
        default=None, kw_only=True, compare=False, repr=False
    )
    _FIGURES: ClassVar[tuple[str, ...]]

    @cached_property
    def _errors(self) -> Errors:
        assert self._analyse, "only a report from `Model.evaluate` has the details"
        return self._analyse()

    @property
    def confusion(self) -> dict[tuple[str | None, str | None], int]:
        """The counts that are not 0, by (label, prediction). None stands for no class."""
        names = {NO_CLASS: None, **dict(enumerate(self._errors.names))}
        counts = Counter[tuple[str | None, str | None]]()  # Two classes may share a name.
        for (label, predicted), count in sorted(self._errors.confusion.items()):
            counts[names[label], names[predicted]] += count
        return dict(counts)

    @cached_property
    def label_issues(self) -> list[LabelIssue]:
        """The likely mistakes in the labels. Those that the model is surest of come first."""
        return self._find_label_issues()

    def to_json(self, against: Self | None = None) -> str:
        figures = self._collect_figures()
        if against:
            self._check_is_same_kind(against)
            figures["against"] = against._collect_figures()
        text = json.dumps(figures, ensure_ascii=False, indent=2, default=str)
        return text.encode(errors="backslashreplace").decode()  # A file name need not be UTF-8.

    def save_html(self, path: StrPath, against: Self | None = None) -> None:
        """Write the report as one self-contained page, with another model's beside it if given."""
        reports, notes = [self], []
        if against:
            self._check_is_same_kind(against)
            reports, notes = [self, against], warn_if_incomparable(self, against)
        subjects = [Subject(x.model, x.data, (*notes, *x._notes), x._errors) for x in reports]
        page = self._render(subjects)
        make_folder(Path(path).parent)
        with write_atomically(path) as file:
            file.write(page)

    def _check_is_same_kind(self, against: object) -> None:
        if not isinstance(against, _Report):
            cause = f"against takes a report from `evaluate`, not a {type(against).__name__}"
            raise DusknetError(cause)
        if type(against) is not type(self):
            raise DusknetError("a detector's report cannot be compared with a classifier's")

    def _collect_figures(self) -> dict[str, object]:
        keys = "label", "predicted", "count"
        cells = [dict(zip(keys, (*pair, n), strict=True)) for pair, n in self.confusion.items()]
        figures = {key: getattr(self, key) for key in ("model", "data", "images", *self._FIGURES)}
        return figures | {"confusion": cells, "label_issues": [*map(vars, self.label_issues)]}

    @abstractmethod
    def _find_label_issues(self) -> list[LabelIssue]: ...

    @abstractmethod
    def _render(self, subjects: list[Subject[Errors]]) -> bytes: ...


@dataclass(frozen=True)
class DetectorReport(_Report[DetectionErrors]):
    """COCO's average precision, from 0 to 1. Only classes that have labelled boxes count.

    Precision, recall, F1 and the confusion matrix count all boxes at an IoU of 0.5, and at
    `best_thresh`.
    """

    ap: float
    """The mean over the IoU thresholds from 0.5 to 0.95."""
    ap50: float
    ap_by_class: dict[str, float]
    ap50_by_class: dict[str, float]
    _FIGURES = (
        *("ap", "ap50", "ap_by_class", "ap50_by_class", "ap_by_size"),
        *("best_thresh", "is_thresh_reliable", "f1", "precision", "recall"),
    )

    @property
    def ap_by_size(self) -> dict[str, float]:
        return self._errors.coco.ap_by_size

    @property
    def best_thresh(self) -> float | None:
        """The threshold with the best F1, in hundredths, or None if the model finds no object."""
        return self._errors.best_thresh

    @property
    def is_thresh_reliable(self) -> bool:
        """Whether there are enough labels, and the model is good enough, to trust `best_thresh`."""
        return self._errors.is_thresh_reliable

    @property
    def f1(self) -> float:
        return self._errors.f1

    @property
    def precision(self) -> float:
        return self._errors.precision

    @property
    def recall(self) -> float:
        return self._errors.recall

    def __str__(self) -> str:
        rows = [(name, ap, self.ap50_by_class[name]) for name, ap in self.ap_by_class.items()]
        width = max(len(name) for name in ("Class", *self.ap_by_class))
        table = [f"{name:{width}}  {ap:.3f}  {ap50:.3f}" for name, ap, ap50 in rows]
        total = f"AP {self.ap:.3f}, AP50 {self.ap50:.3f} on {self.images} images"
        return "\n".join([f"{'Class':{width}}     AP   AP50", *table, "", total])

    def _find_label_issues(self) -> list[LabelIssue]:
        return find_label_issues(self._errors)

    def _render(self, subjects: list[Subject[DetectionErrors]]) -> bytes:
        return render_detector_report(subjects, self.label_issues)


@dataclass(frozen=True)
class ClassifierReport(_Report[ClassificationErrors]):
    """The share of images whose class is the likeliest, and the share among the five likeliest."""

    top1: float
    top5: float
    _FIGURES = "top1", "top5", "top1_by_class"

    @property
    def top1_by_class(self) -> dict[str, float]:
        return {self._errors.names[n]: top1 for n, top1 in self._errors.top1_by_class.items()}

    def __str__(self) -> str:
        return f"Top-1 {self.top1:.3f}, top-5 {self.top5:.3f} on {self.images} images"

    def _find_label_issues(self) -> list[LabelIssue]:
        return self._errors.find_label_issues()

    def _render(self, subjects: list[Subject[ClassificationErrors]]) -> bytes:
        return render_classifier_report(subjects, self.label_issues)


def evaluate_detector(
    detector: Detector, names: list[str], source: StrPath, nms: float, held_out: list[str]
) -> DetectorReport:
    notes: list[str] = []
    dataset, images = _read_scored_images(source, "detector", names, held_out, notes)
    labelled = np.concatenate([dataset.labels[image][:, 4] for image in images]).astype(np.int64)
    if not len(labelled):
        raise DusknetError("has no boxes in the images to score", source)
    to_dataset = _match_classes(names, dataset.names, set(labelled.tolist()), source, notes)
    matches = match_detections(detector, dataset, images, to_dataset, nms)
    report = make_detector_report(matches, dataset.names)
    if not report.ap_by_class:
        raise DusknetError("has no boxes in the images that can be read", source)
    return replace(report, data=str(source), _notes=tuple(notes))


def evaluate_classifier(
    classifier: Classifier, names: list[str], source: StrPath, held_out: list[str]
) -> ClassifierReport:
    notes: list[str] = []
    dataset, images = _read_scored_images(source, "classifier", names, held_out, notes)
    labelled = {dataset.classes[image] for image in images}
    to_dataset = _match_classes(names, dataset.names, labelled, source, notes)
    report = make_classifier_report(collect_answers(classifier, dataset, images, to_dataset), names)
    return replace(report, data=str(source), _notes=tuple(notes))


def match_detections(
    detector: Detector, dataset: Dataset, images: list[Path], to_dataset: ClassIds, nms: float
) -> Matches:
    matches = Matches(len(dataset.names))
    classes = (dataset.labels[image][:, 4].astype(np.int64) for image in images)
    if any(np.bincount(each, minlength=1).max() > MAX_DETECTIONS for each in classes):
        warn_once(
            f"COCO's AP counts only {MAX_DETECTIONS} detections of a class in an image, and some "
            "images have more objects than that, so even a perfect model scores less than 1"
        )
    for index, boxes in stream_files(detector, images, DetectOptions(_LOWEST_SCORE, nms)):
        image, boxes = images[index], replace(boxes, classes=to_dataset[boxes.classes])
        known = boxes.take(boxes.classes != NO_CLASS)
        matches.add(image, known, dataset.labels[image], dataset.ignored.get(image))
    return matches


def make_detector_report(matches: Matches, names: list[str]) -> DetectorReport:
    coco = matches.coco.report()
    ap_by_class, ap50_by_class = (
        {name: ap for name, ap in zip(names, each, strict=True) if not math.isnan(ap)}
        for each in (coco.ap_by_class, coco.ap50_by_class)
    )
    figures = coco.ap, coco.ap50, ap_by_class, ap50_by_class
    analyse = partial(DetectionErrors, matches.images, names, coco)
    return DetectorReport(len(matches.images), *figures, _analyse=analyse)


def collect_answers(
    classifier: Classifier, dataset: Dataset, images: list[Path], to_dataset: ClassIds
) -> Answers:
    answers = Answers(dataset.names)
    for index, probabilities in stream_files(classifier, images, classifier.default_views):
        image, top = images[index], take_top_k(probabilities, _TOP_K)
        truth, best = dataset.classes[image], [int(to_dataset[class_id]) for class_id, _ in top]
        answers.rows.append(Answer(image, truth, best[0], *top[0], truth in best))
    return answers


def make_classifier_report(answers: Answers, names: list[str] | None = None) -> ClassifierReport:
    """`names` are the model's, if they are not the data set's."""
    analyse = partial(ClassificationErrors, answers, names or answers.names)
    return ClassifierReport(len(answers.rows), answers.value, answers.top5, _analyse=analyse)


def warn_if_incomparable(first: _Report[Any], second: _Report[Any]) -> list[str]:
    """Warn if two reports are of different images, and return that as a note for the page."""
    ours, theirs = ({x.path.absolute() for x in each._errors.images} for each in (first, second))
    if ours == theirs:
        return []
    note = "The two models were scored on different images, so their figures do not compare"
    log.warning(f"{note}. Give both the same validation split")
    return [note]


def _read_scored_images(
    source: StrPath, task: Task, names: list[str], held_out: list[str], notes: list[str]
) -> tuple[Dataset, list[Path]]:
    """Choose the images to score. `held_out` has the fingerprints from the model file.

    What a reader of the report must know of that choice is appended to `notes`.
    """
    dataset = read_dataset(source, task, names, valid_only=True)
    if not dataset.valid and (images := _find_held_out(dataset.train, set(held_out))):
        cause = "is what the model was trained on, so only the images that were held out are scored"
        log.info(add_location(cause, source))
        return dataset, images
    if dataset.test and not dataset.valid:  # The rest are training images, as `train` splits them.
        dataset = hold_out(dataset, source)
    if dataset.valid:
        return dataset, dataset.valid
    log.info(add_location("has no validation split, so all of its images are scored", source))
    notes.append(
        "The data has no validation split, so all of its images are scored. If the model was "
        "trained on them, it will do worse on new images than it does here"
    )
    return dataset, dataset.train


def _find_held_out(images: list[Path], held_out: set[str]) -> list[Path]:
    """Return the images that training held out, or an empty list if half or more are missing."""
    fingerprints = dict(zip(images, take_fingerprints(images), strict=True)) if held_out else {}
    found = [image for image, fingerprint in fingerprints.items() if fingerprint in held_out]
    return found if 2 * len(found) > len(held_out) else []


def _match_classes(
    names: list[str],
    dataset_names: list[str],
    labelled: set[int],
    source: StrPath,
    notes: list[str],
) -> ClassIds:
    """Match classes by name. `labelled` holds the data set's classes that are to be scored."""
    if names == dataset_names:
        return np.arange(len(names))
    exact = {name: class_id for class_id, name in enumerate(dataset_names)}
    alike = {normalize_name(name): exact[name] for name in exact if name not in names}
    ids = [exact.get(name, alike.get(normalize_name(name), NO_CLASS)) for name in names]
    unknown = [dataset_names[class_id] for class_id in sorted(labelled - set(ids))]
    if len(unknown) == len(labelled):
        if names == [str(class_id) for class_id in range(len(dataset_names))]:
            return np.arange(len(names))  # The model has no names, so only the order can tell.
        cause = f"has none of the model's classes: it has {_abridge(unknown)}"
        raise DusknetError(f"{cause}, and the model has {_abridge(names)}", source)
    if unknown:
        cause = f"has classes that the model lacks, which score 0: {_abridge(unknown)}"
        log.warning(add_location(cause, source))
        notes.append(f"The data {cause}")
    return np.array(ids)


def _abridge(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
