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


@dataclass(frozen=True)
class MapOptions:
    thresh: float = 0.25
    """The score threshold for the TP and FP counts and the mean IoU. It does not affect AP."""
    iou_thresh: float = 0.5
    points: int = 0
    """The number of recall levels that AP averages over. With 0, AP is the curve's exact area."""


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
        """The mAP: the mean over all classes, including classes that have no truths."""
        return sum(self.average_precisions) / len(self.average_precisions)


class MapAccumulator:
    def __init__(self, names: list[str], options: MapOptions) -> None:
        self._names, self._options = names, options
        self._truths = np.zeros(len(names), np.int64)
        # Each row is a detection's class id, score and IoU. A false positive has an IoU of 0.
        self._rows = [np.empty((0, 3), np.float32)]

    def add(self, boxes: Boxes, truth: Truth, difficult: Truth) -> Boxes:
        """Add an image's detections, which must be sorted best first. Return those that count.

        A detection does not count if it matches a `difficult` box and no truth. If several
        detections match one truth, only the first is a true positive.
        """
        ious, truth_ids = self._match(boxes, truth)
        matched = np.flatnonzero(ious)
        first = matched[np.unique(truth_ids[matched], return_index=True)[1]]
        true_ious = np.zeros_like(ious)
        true_ious[first] = ious[first]
        counted = (ious > 0) | (self._match(boxes, difficult)[0] == 0)
        rows = np.column_stack([boxes.classes, boxes.scores, true_ious])
        self._rows.append(rows[counted].astype(np.float32))
        self._truths += np.bincount(truth[:, 4].astype(np.int64), minlength=len(self._names))
        return boxes.take(counted)

    def merge(self, other: Self) -> Self:
        self._rows += other._rows
        self._truths += other._truths
        return self

    def report(self) -> MapReport:
        rows = np.concatenate(self._rows)
        class_ids, scores, ious = rows[np.lexsort((-rows[:, 1], rows[:, 0]))].T
        class_ids = class_ids.astype(np.int64)
        true, confident = ious > 0, scores > self._options.thresh
        classes = len(self._names)
        hits = np.split(true, np.searchsorted(class_ids, range(1, classes)))
        by_class = list(zip(hits, self._truths.tolist(), strict=True))
        return MapReport(
            self._options,
            self._names,
            [_average_precision(*each, self._options.points) for each in by_class],
            [_sample_curve(*each, _CURVE_POINTS) for each in by_class],
            true_positives=np.bincount(class_ids[confident & true], minlength=classes).tolist(),
            false_positives=np.bincount(class_ids[confident & ~true], minlength=classes).tolist(),
            detections=len(rows),
            truths=int(self._truths.sum()),
            mean_iou=float(ious[confident].sum() / max(1, confident.sum())),
        )

    def _match(self, boxes: Boxes, truth: Truth) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Return each box's best same-class IoU (0 if not over `iou_thresh`) and truth index."""
        ious = _pairwise_iou(boxes, truth)
        ious *= (ious > self._options.iou_thresh) & (boxes.classes[:, None] == truth[:, 4])
        ious = np.pad(ious, ((0, 0), (0, 1)))  # `max` needs a column even if there is no truth.
        return ious.max(1), ious.argmax(1)


@dataclass(frozen=True)
class Recall:
    images: int = 0
    proposals: int = 0
    truths: int = 0
    covered: int = 0
    iou_sum: float = 0.0

    def accumulate(self, proposals: Boxes, truth: Truth) -> "Recall":
        best = _pairwise_iou(proposals, truth).max(0, initial=0)
        return Recall(
            self.images + 1,
            self.proposals + len(proposals),
            self.truths + len(truth),
            self.covered + int((best > _COVERED_IOU).sum()),
            self.iou_sum + float(best.sum()),
        )


class ConfusionMatrix:
    def __init__(self, classes: int, options: MapOptions) -> None:
        self._options = options
        self.counts = np.zeros((classes + 1, classes + 1), np.int64)
        """Counts by [true class, detected class]. The last row and column stand for background."""

    def add(self, boxes: Boxes, truth: Truth) -> None:
        """Match each confident box, best first, to the closest unmatched truth of any class."""
        boxes = boxes.take(boxes.scores > self._options.thresh).keep_best_classes()
        true_classes = truth[:, 4].astype(np.int64)
        unmatched = np.ones(len(truth), np.bool_)
        for class_id, ious in zip(boxes.classes, _pairwise_iou(boxes, truth), strict=True):
            if (ious * unmatched).max(initial=0) > self._options.iou_thresh:
                best = (ious * unmatched).argmax()
                unmatched[best] = False
                self.counts[true_classes[best], class_id] += 1
            else:
                self.counts[-1, class_id] += 1
        np.add.at(self.counts[:, -1], true_classes[unmatched], 1)


def _pairwise_iou(boxes: Boxes, truth: Truth) -> NDArray[np.float32]:
    return iou(torch.from_numpy(boxes.boxes)[:, None], torch.from_numpy(truth)[None]).numpy()


def _average_precision(hits: NDArray[np.bool_], truths: int, points: int) -> float:
    """Return one class's AP. `hits` marks its true positives, in order of falling score."""
    if points:
        return float(_sample_curve(hits, truths, points).mean())
    return float(_envelope(hits)[hits].sum() / max(1, truths))


def _sample_curve(hits: NDArray[np.bool_], truths: int, points: int) -> NDArray[np.float64]:
    recalls = hits.cumsum() / max(1, truths)
    reached = np.searchsorted(recalls, np.arange(points) / max(1, points - 1))
    return np.append(_envelope(hits), 0)[reached]


def _envelope(hits: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return, for each detection, the highest precision reached at it or at any later one."""
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]
