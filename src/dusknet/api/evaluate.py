"""Scoring a model on a user's data set, and the reports that `Model.evaluate` returns."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dusknet.data.datasets import normalize_name
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.inference.classifier import Classifier, take_top_k
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.stream import stream_files
from dusknet.log import log, warn_once
from dusknet.metrics.accuracy import Accuracy
from dusknet.metrics.coco import MAX_DETECTIONS, CocoAccumulator
from dusknet.project.dataset import Dataset, Task, read_dataset
from dusknet.project.split import hold_out, take_fingerprints

# AP covers the whole precision-recall curve, so it needs the least confident detections too.
_LOWEST_SCORE = 0.001
_TOP_K, _NAMES_SHOWN = 5, 5
_UNMATCHED = -1

ClassIds = NDArray[np.int64]
"""The data set's class id for each of the model's classes, or `_UNMATCHED`."""


@dataclass(frozen=True)
class _Report:
    images: int

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False, indent=2)


@dataclass(frozen=True)
class DetectorReport(_Report):
    """COCO's average precision, from 0 to 1. Only classes that have labelled boxes count."""

    ap: float
    """The mean over the IoU thresholds from 0.5 to 0.95."""
    ap50: float
    ap_by_class: dict[str, float]
    ap50_by_class: dict[str, float]

    def __str__(self) -> str:
        rows = [(name, ap, self.ap50_by_class[name]) for name, ap in self.ap_by_class.items()]
        width = max(len(name) for name in ("Class", *self.ap_by_class))
        table = [f"{name:{width}}  {ap:.3f}  {ap50:.3f}" for name, ap, ap50 in rows]
        total = f"AP {self.ap:.3f}, AP50 {self.ap50:.3f} on {self.images} images"
        return "\n".join([f"{'Class':{width}}     AP   AP50", *table, "", total])


@dataclass(frozen=True)
class ClassifierReport(_Report):
    """The share of images whose class is the likeliest, and the share among the five likeliest."""

    top1: float
    top5: float

    def __str__(self) -> str:
        return f"Top-1 {self.top1:.3f}, top-5 {self.top5:.3f} on {self.images} images"


def evaluate_detector(
    detector: Detector, names: list[str], source: StrPath, nms: float, held_out: list[str]
) -> DetectorReport:
    dataset, images = _read_scored_images(source, "detector", names, held_out)
    labelled = np.concatenate([dataset.labels[image][:, 4] for image in images]).astype(np.int64)
    if not len(labelled):
        raise DusknetError("has no boxes in the images to score", source)
    to_dataset = _match_classes(names, dataset.names, set(labelled.tolist()), source)
    matches = match_detections(detector, dataset, images, to_dataset, nms)
    report = make_detector_report(matches, dataset.names)
    if not report.ap_by_class:
        raise DusknetError("has no boxes in the images that can be read", source)
    return report


def evaluate_classifier(
    classifier: Classifier, names: list[str], source: StrPath, held_out: list[str]
) -> ClassifierReport:
    dataset, images = _read_scored_images(source, "classifier", names, held_out)
    labelled = {dataset.classes[image] for image in images}
    to_dataset = _match_classes(names, dataset.names, labelled, source)
    return make_classifier_report(count_hits(classifier, dataset, images, to_dataset))


def match_detections(
    detector: Detector, dataset: Dataset, images: list[Path], to_dataset: ClassIds, nms: float
) -> CocoAccumulator:
    matches = CocoAccumulator(len(dataset.names))
    classes = (dataset.labels[image][:, 4].astype(np.int64) for image in images)
    if any(np.bincount(each, minlength=1).max() > MAX_DETECTIONS for each in classes):
        warn_once(
            f"COCO's AP counts only {MAX_DETECTIONS} detections of a class in an image, and some "
            "images have more objects than that, so even a perfect model scores less than 1"
        )
    for index, boxes in stream_files(detector, images, DetectOptions(_LOWEST_SCORE, nms)):
        image, boxes = images[index], replace(boxes, classes=to_dataset[boxes.classes])
        known = boxes.take(boxes.classes != _UNMATCHED)
        matches.add(known, dataset.labels[image], dataset.ignored.get(image))
    return matches


def make_detector_report(matches: CocoAccumulator, names: list[str]) -> DetectorReport:
    report = matches.report()
    ap_by_class, ap50_by_class = (
        {name: ap for name, ap in zip(names, each, strict=True) if not math.isnan(ap)}
        for each in (report.ap_by_class, report.ap50_by_class)
    )
    return DetectorReport(matches.images, report.ap, report.ap50, ap_by_class, ap50_by_class)


def count_hits(
    classifier: Classifier, dataset: Dataset, images: list[Path], to_dataset: ClassIds
) -> Accuracy:
    accuracy = Accuracy(_TOP_K)
    for index, probabilities in stream_files(classifier, images, classifier.default_views):
        best = [int(to_dataset[class_id]) for class_id, _ in take_top_k(probabilities, _TOP_K)]
        accuracy = accuracy.accumulate(best, dataset.classes[images[index]])
    return accuracy


def make_classifier_report(accuracy: Accuracy) -> ClassifierReport:
    return ClassifierReport(accuracy.images, accuracy.by_k[1], accuracy.by_k[_TOP_K])


def _read_scored_images(
    source: StrPath, task: Task, names: list[str], held_out: list[str]
) -> tuple[Dataset, list[Path]]:
    """Choose the images to score. `held_out` has the fingerprints from the model file."""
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
    return dataset, dataset.train


def _find_held_out(images: list[Path], held_out: set[str]) -> list[Path]:
    """Return the images that training held out, or an empty list if half or more are missing."""
    fingerprints = dict(zip(images, take_fingerprints(images), strict=True)) if held_out else {}
    found = [image for image, fingerprint in fingerprints.items() if fingerprint in held_out]
    return found if 2 * len(found) > len(held_out) else []


def _match_classes(
    names: list[str], dataset_names: list[str], labelled: set[int], source: StrPath
) -> ClassIds:
    """Match classes by name. `labelled` holds the data set's classes that are to be scored."""
    if names == dataset_names:
        return np.arange(len(names))
    exact = {name: class_id for class_id, name in enumerate(dataset_names)}
    alike = {normalize_name(name): exact[name] for name in exact if name not in names}
    ids = [exact.get(name, alike.get(normalize_name(name), _UNMATCHED)) for name in names]
    unknown = [dataset_names[class_id] for class_id in sorted(labelled - set(ids))]
    if len(unknown) == len(labelled):
        if names == [str(class_id) for class_id in range(len(dataset_names))]:
            return np.arange(len(names))  # The model has no names, so only the order can tell.
        cause = f"has none of the model's classes: it has {_abridge(unknown)}"
        raise DusknetError(f"{cause}, and the model has {_abridge(names)}", source)
    if unknown:
        cause = f"has classes that the model lacks, which score 0: {_abridge(unknown)}"
        log.warning(add_location(cause, source))
    return np.array(ids)


def _abridge(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
