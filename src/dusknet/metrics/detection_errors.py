"""A detector's F1 at every threshold, and its errors at the threshold with the best F1.

Detections are matched to truths as COCO does at an IoU of 0.5, but with no limit for each class.
The types of false positive are those of TIDE (Bolya et al., 2020).
"""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dusknet.formats.boxes import Boxes
from dusknet.formats.labels import Truth
from dusknet.metrics.coco import (
    MAX_DETECTIONS,
    CocoAccumulator,
    CocoReport,
    Floats,
    Mask,
    compute_ious,
    to_pixels,
)

Integers = NDArray[np.int64]
Records = NDArray[Any]
Confusion = Counter[tuple[int, int]]
"""Counts by (true class, predicted class). `NO_CLASS` stands for the background."""

THRESHOLDS = np.arange(1, 100) / 100
NO_CLASS = -1
MATCH_IOU = 0.5
MIN_TRUTHS, MIN_F1 = 30, 0.2
"""With fewer truths or a lower F1, the best threshold says more about chance than the model."""

_NEAR_IOU = 0.1  # A false positive that overlaps no truth by this much is on the background.
_DEFAULT_THRESH = 0.25
_SPARE_DETECTIONS = 300
_BOX = np.dtype(
    [
        ("image", np.int64),
        ("class_id", np.int64),
        ("corners", np.float64, (2, 2)),  # The top left and bottom right corner, in pixels.
        ("score", np.float32),  # A truth has the score of the detection that matches it, or 0.
    ]
)
_PAIR = np.dtype([("detection", np.int64), ("truth", np.int64), ("iou", np.float64)])


class Outcome(IntEnum):
    """What a detection is: a true positive, one of four types of false positive, or neither."""

    TRUE = 0
    WRONG_CLASS = 1
    DUPLICATE = 2
    POOR_LOCATION = 3
    BACKGROUND = 4
    UNCOUNTED = 5
    """It scores no more than the threshold, or lies in a crowd."""


class ScoredImage(NamedTuple):
    path: Path
    boxes: Boxes
    truth: Truth
    crowds: Truth | None = None


class Matches:
    """Collects each image's results: COCO's matches for AP, and the boxes for `DetectionErrors`."""

    def __init__(self, classes: int) -> None:
        self.coco, self.images = CocoAccumulator(classes), list[ScoredImage]()

    def add(self, path: Path, boxes: Boxes, truth: Truth, crowds: Truth | None = None) -> None:
        """Add an image's detections, which must be sorted best first."""
        self.coco.add(boxes, truth, crowds)
        most = 2 * len(truth) + _SPARE_DETECTIONS  # An untrained model has thousands of boxes.
        kept = np.flatnonzero(boxes.scores[:most] > float(THRESHOLDS[0]))
        self.images.append(ScoredImage(path, boxes.take(kept), truth, crowds))

    def merge(self, other: Self) -> Self:
        self.coco.merge(other.coco)
        self.images += other.images
        return self


@dataclass(frozen=True)
class ThresholdCurves:
    """The numbers of true positives and of detections above each of `THRESHOLDS`."""

    true: Integers
    detected: Integers
    truths: int

    @property
    def precision(self) -> Floats:
        return self.true / self.detected.clip(min=1)

    @property
    def recall(self) -> Floats:
        return self.true / max(1, self.truths)

    @property
    def f1(self) -> Floats:
        return 2 * self.true / (self.detected + self.truths).clip(min=1)

    @property
    def best_thresh(self) -> float | None:
        """The threshold with the best F1, or None if nothing is found at any threshold."""
        # Of equally good thresholds, the middle one has the most margin on new images.
        tied = THRESHOLDS[self.f1 == self.f1.max()]
        return float(tied[len(tied) // 2]) if self.true.any() else None


class DetectionErrors:
    """All images' boxes in two tables, `detections` and `truths`, and how they match."""

    def __init__(self, images: list[ScoredImage], names: list[str], coco: CocoReport) -> None:
        self.images, self.names, self.coco = images, names, coco
        self.detections, self.truths, self.pairs, in_crowd = _tabulate(images)
        detections, truths, pairs = self.detections, self.truths, self.pairs
        self.same_class: Mask = (
            detections["class_id"][pairs["detection"]] == truths["class_id"][pairs["truth"]]
        )
        """Whether the two boxes of each of `pairs` have one class."""
        self.matches = match_greedily(pairs[self.same_class & (pairs["iou"] >= MATCH_IOU)])
        truths["score"][self.matches["truth"]] = detections["score"][self.matches["detection"]]
        is_true = make_mask(len(detections), self.matches["detection"])
        self.is_false: Mask = ~is_true & ~in_crowd

        true, counted = (self._count_by_threshold(each) for each in (is_true, is_true | ~in_crowd))
        totals = np.bincount(truths["class_id"], minlength=len(names)).tolist()
        self.curves_by_class = [*map(ThresholdCurves, true, counted, totals)]
        self.curves = ThresholdCurves(true.sum(0), counted.sum(0), len(truths))

        self.best_thresh = self.curves.best_thresh
        self.thresh = self.best_thresh or _DEFAULT_THRESH
        """The threshold at which the errors are counted."""
        self.thresh_index = int(np.searchsorted(THRESHOLDS, self.thresh))
        self.precision = float(self.curves.precision[self.thresh_index])
        self.recall = float(self.curves.recall[self.thresh_index])
        self.f1 = float(self.curves.f1[self.thresh_index])
        self.is_missed: Mask = truths["score"] <= self.thresh
        self.outcomes, self.confusion = self._classify_detections(is_true)

    @property
    def is_thresh_reliable(self) -> bool:
        return len(self.truths) >= MIN_TRUTHS and self.f1 >= MIN_F1

    @property
    def is_crowded(self) -> bool:
        """Whether some image has more objects of a class than COCO's AP counts."""
        groups = self.truths["image"] * len(self.names) + self.truths["class_id"]
        return bool(np.unique(groups, return_counts=True)[1].max() > MAX_DETECTIONS)

    def count_errors_by_image(self) -> Integers:
        """Return each image's number of false positives and missed truths together."""
        is_false = (self.outcomes != Outcome.TRUE) & (self.outcomes != Outcome.UNCOUNTED)
        owners = self.detections["image"][is_false], self.truths["image"][self.is_missed]
        return np.bincount(np.concatenate(owners), minlength=len(self.images))

    def _count_by_threshold(self, selected: Mask) -> Integers:
        """Count the selected detections by class, and by the threshold that they exceed."""
        scores, class_ids = (self.detections[key][selected] for key in ("score", "class_id"))
        exceeded = np.searchsorted(THRESHOLDS.astype(np.float32), scores)  # As `detect` compares.
        counts = np.zeros((len(self.names), len(THRESHOLDS) + 1), np.int64)
        np.add.at(counts, (class_ids, exceeded), 1)
        # Column n counts the scores that exceed exactly n thresholds, so sum from the right.
        return counts[:, :0:-1].cumsum(1)[:, ::-1]

    def _classify_detections(self, is_true: Mask) -> tuple[Integers, Confusion]:
        """Return each detection's `Outcome`, and the confusion matrix that agrees with them."""
        pairs, passes = self.pairs, self.detections["score"] > self.thresh
        is_false = passes & self.is_false
        wrong, fits = is_false[pairs["detection"]], pairs["iou"] >= MATCH_IOU
        outcomes = np.full(len(passes), Outcome.UNCOUNTED, np.int64)
        outcomes[passes & is_true], outcomes[is_false] = Outcome.TRUE, Outcome.BACKGROUND
        # Each line overrides those before it.
        outcomes[pairs["detection"][wrong & self.same_class]] = Outcome.POOR_LOCATION
        outcomes[pairs["detection"][wrong & fits & ~self.same_class]] = Outcome.WRONG_CLASS
        outcomes[pairs["detection"][wrong & fits & self.same_class]] = Outcome.DUPLICATE
        confused = match_greedily(pairs[wrong & fits & self.is_missed[pairs["truth"]]])
        outcomes[confused["detection"]] = Outcome.WRONG_CLASS

        true_classes, found_classes = self.truths["class_id"], self.detections["class_id"]
        predicted = np.where(self.is_missed, NO_CLASS, true_classes)
        predicted[confused["truth"]] = found_classes[confused["detection"]]
        confusion = Counter(zip(true_classes.tolist(), predicted.tolist(), strict=True))
        spare = found_classes[is_false & ~make_mask(len(passes), confused["detection"])]
        confusion.update((NO_CLASS, class_id) for class_id in spare.tolist())
        return outcomes, confusion


def match_greedily(pairs: Records) -> Records:
    """Go through the pairs in order, and keep each whose detection and truth are both free."""
    kept, detections, truths = [], set(), set()
    for row, (detection, truth) in enumerate(pairs[["detection", "truth"]].tolist()):
        if detection not in detections and truth not in truths:
            kept.append(row)
            detections.add(detection)
            truths.add(truth)
    return pairs[kept]


def make_mask(length: int, indices: Integers) -> Mask:
    """Return a mask of `length` that is true at `indices`."""
    return np.bincount(indices, minlength=length) > 0


def find_rows(boxes: Records, image: int) -> slice:
    """Return where one image's boxes are in `detections` or `truths`."""
    return slice(*np.searchsorted(boxes["image"], [image, image + 1]))


def _tabulate(images: list[ScoredImage]) -> tuple[Records, Records, Records, Mask]:
    """Return the detections, the truths, the pairs that overlap, and the detections in crowds.

    The pairs are in the order for matching: the best detection first, and then its highest IoU.
    """
    detections = np.zeros(sum(len(image.boxes) for image in images), _BOX)
    truths = np.zeros(sum(len(image.truth) for image in images), _BOX)
    in_crowd, overlaps = np.zeros(len(detections), np.bool_), []
    own, wanted = slice(0, 0), slice(0, 0)
    for number, (_, boxes, truth, crowds) in enumerate(images):
        own = slice(own.stop, own.stop + len(boxes))
        wanted = slice(wanted.stop, wanted.stop + len(truth))
        found, labelled = (to_pixels(each, boxes.image_size) for each in (boxes.boxes, truth))
        _fill(detections[own], number, boxes.classes, found, boxes.scores)
        _fill(truths[wanted], number, truth[:, 4], labelled, 0)
        ious = compute_ious(found, labelled)
        rows, columns = np.nonzero(ious >= _NEAR_IOU)
        overlaps.append(np.empty(len(rows), _PAIR))
        _fill(overlaps[-1], rows + own.start, columns + wanted.start, ious[rows, columns])
        if crowds is not None:
            inside = compute_ious(found, to_pixels(crowds, boxes.image_size), np.True_) >= MATCH_IOU
            in_crowd[own] = (inside & (boxes.classes[:, None] == crowds[:, 4])).any(1)
    pairs = np.concatenate(overlaps)
    order = np.lexsort((-pairs["truth"], -pairs["iou"], pairs["detection"]))
    return detections, truths, pairs[order], in_crowd


def _fill(records: Records, *columns: object) -> None:
    for name, column in zip(records.dtype.names or (), columns, strict=True):
        records[name] = column
