"""A detector's metrics: mAP as Pascal VOC defines it, recall, and the confusion matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from dusknet.formats.boxes import Boxes
from dusknet.formats.labels import Truth
from dusknet.ops.boxes import iou

_CURVE_POINTS = 201
_COVERED_IOU = 0.5


def compute_ious(found: Boxes, truth: Truth) -> NDArray[np.float32]:
    return iou(torch.from_numpy(found.boxes)[:, None], torch.from_numpy(truth)[None]).numpy()


@dataclass(frozen=True)
class MapOptions:
    thresh: float = 0.25
    """Moves the counts and the mean IoU, never the average precision."""
    iou_thresh: float = 0.5
    points: int = 0
    """How many recalls to sample the precision at. 0 takes the area under the curve."""


@dataclass(frozen=True)
class MapReport:
    options: MapOptions
    names: list[str]
    average_precisions: list[float]
    curves: list[NDArray[np.float64]]
    """Each class's precision at evenly spaced recalls."""
    true_positives: list[int]
    false_positives: list[int]
    detections: int
    truths: int
    mean_iou: float

    @property
    def value(self) -> float:
        """The mean over all classes, even those that no image holds."""
        return sum(self.average_precisions) / len(self.average_precisions)


class MapAccumulator:
    def __init__(self, names: list[str], options: MapOptions) -> None:
        self._names, self._options = names, options
        self._truths = np.zeros(len(names), np.int64)
        # For each detection: its class, its score, and its IoU if it is true or else 0.
        self._rows = [np.empty((0, 3), np.float32)]

    def add(self, found: Boxes, truth: Truth, difficult: Truth) -> Boxes:
        """Each detection takes its best truth, and is false if a better detection has taken it.

        One that matches no truth but a `difficult` box counts for nothing. Returns the others.
        """
        fit, taken = self._best_matches(found, truth)
        matched = np.flatnonzero(fit)
        first = matched[np.unique(taken[matched], return_index=True)[1]]
        true_fit = np.zeros_like(fit)
        true_fit[first] = fit[first]
        counts = (fit > 0) | (self._best_matches(found, difficult)[0] == 0)
        rows = np.column_stack([found.classes, found.scores, true_fit])
        self._rows.append(rows[counts].astype(np.float32))
        self._truths += np.bincount(truth[:, 4].astype(np.int64), minlength=len(self._names))
        return found.take(counts)

    def merge(self, other: Self) -> Self:
        self._rows += other._rows
        self._truths += other._truths
        return self

    def report(self) -> MapReport:
        rows = np.concatenate(self._rows)
        kinds, scores, fits = rows[np.lexsort((-rows[:, 1], rows[:, 0]))].T
        kinds, true, confident = kinds.astype(np.int64), fits > 0, scores > self._options.thresh
        classes = len(self._names)
        hits = np.split(true, np.searchsorted(kinds, range(1, classes)))
        by_class = list(zip(hits, self._truths.tolist(), strict=True))
        return MapReport(
            self._options,
            self._names,
            [_average_precision(*each, self._options.points) for each in by_class],
            [_curve(*each, _CURVE_POINTS) for each in by_class],
            true_positives=np.bincount(kinds[confident & true], minlength=classes).tolist(),
            false_positives=np.bincount(kinds[confident & ~true], minlength=classes).tolist(),
            detections=len(rows),
            truths=int(self._truths.sum()),
            mean_iou=float(fits[confident].sum() / max(1, confident.sum())),
        )

    def _best_matches(
        self, found: Boxes, truth: Truth
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Each detection's best IoU with a truth of its class, 0 if too low; and that truth."""
        fits = compute_ious(found, truth)
        fits *= (fits > self._options.iou_thresh) & (found.classes[:, None] == truth[:, 4])
        fits = np.pad(fits, ((0, 0), (0, 1)))  # an image may have no truths
        return fits.max(1), fits.argmax(1)


def _average_precision(hits: NDArray[np.bool_], truths: int, points: int) -> float:
    """`hits` tells which of a class's detections are true, best first."""
    if points:
        return float(_curve(hits, truths, points).mean())
    return float(_envelope(hits)[hits].sum() / max(1, truths))


def _curve(hits: NDArray[np.bool_], truths: int, points: int) -> NDArray[np.float64]:
    recalls = hits.cumsum() / max(1, truths)
    reached = np.searchsorted(recalls, np.arange(points) / max(1, points - 1))
    return np.append(_envelope(hits), 0)[reached]


def _envelope(hits: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The best precision at each detection or after it."""
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


@dataclass(frozen=True)
class Recall:
    images: int = 0
    proposals: int = 0
    truths: int = 0
    covered: int = 0
    iou_sum: float = 0.0

    def plus(self, proposals: Boxes, truth: Truth) -> "Recall":
        best = compute_ious(proposals, truth).max(0, initial=0)
        return Recall(
            self.images + 1,
            self.proposals + len(proposals),
            self.truths + len(truth),
            self.covered + int((best > _COVERED_IOU).sum()),
            self.iou_sum + float(best.sum()),
        )


class Confusion:
    def __init__(self, classes: int, options: MapOptions) -> None:
        self._options = options
        self.counts = np.zeros((classes + 1, classes + 1), np.int64)
        """True class by detected class. The last of each is nothing."""

    def add(self, found: Boxes, truth: Truth) -> None:
        """Best first, each confident box takes the free truth of any class that fits best."""
        boxes = found.take(found.scores > self._options.thresh).best_class_of_each_box()
        kinds, free = truth[:, 4].astype(np.int64), np.ones(len(truth), np.bool_)
        for kind, fits in zip(boxes.classes, compute_ious(boxes, truth), strict=True):
            if (fits * free).max(initial=0) > self._options.iou_thresh:
                free[taken := (fits * free).argmax()] = False
                self.counts[kinds[taken], kind] += 1
            else:
                self.counts[-1, kind] += 1
        np.add.at(self.counts[:, -1], kinds[free], 1)
