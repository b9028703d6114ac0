"""COCO's average precision and recall for boxes. The figures equal those of pycocotools."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dusknet.formats.boxes import Boxes
from dusknet.formats.labels import Truth

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100
_LIMITS = 1, 10, MAX_DETECTIONS  # These limit the detections of each class in each image.
_AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_SIZES = list(_AREAS)[1:]
_IOU_COLUMNS = {"0.50:0.95": slice(None), "0.50": slice(0, 1), "0.75": slice(5, 6)}
_MATCHES_SHAPE = len(_AREAS), len(_IOU_THRESHOLDS)
_DETECTION = np.dtype(
    [
        ("class_id", np.int64),
        ("score", np.float64),
        ("rank", np.int64),  # Its place among the detections of its class in its image, from 0.
        ("true", np.bool_, _MATCHES_SHAPE),
        ("false", np.bool_, _MATCHES_SHAPE),  # An ignored detection is neither true nor false.
    ]
)


@dataclass(frozen=True)
class CocoReport:
    """COCO's figures, from 0 to 1. A class with no truths has NaN, and is left out of the means."""

    precision: Floats
    """The average precision by area range, IoU threshold and class."""
    recall: Floats
    """The recall by limit on detections, area range, IoU threshold and class."""
    curves: Floats
    """Each class's precision at 101 evenly spaced recalls, for an IoU of 0.5. The mean is AP50."""
    truths: NDArray[np.int64]
    """The number of truths by area range and class."""

    @property
    def ap(self) -> float:
        return _average(self.precision[0])

    @property
    def ap50(self) -> float:
        return _average(self.precision[0, 0])

    @property
    def ap_by_class(self) -> list[float]:
        return self.precision[0].mean(0).tolist()

    @property
    def ap50_by_class(self) -> list[float]:
        return self.precision[0, 0].tolist()

    @property
    def truths_by_size(self) -> dict[str, int]:
        return dict(zip(_SIZES, self.truths[1:].sum(1).tolist(), strict=True))

    @property
    def ap_by_size(self) -> dict[str, float]:
        """The AP of small, medium and large objects. A size that has no truths is left out."""
        sizes = zip(_SIZES, self.precision[1:], self.truths[1:], strict=True)
        return {size: _average(precision) for size, precision, truths in sizes if truths.any()}

    def summarize(self) -> str:
        """Return the twelve lines that COCO's evaluation prints. The first is AP@[.5:.95]."""
        every_iou, most = "0.50:0.95", MAX_DETECTIONS
        rows = [
            *(("Precision", ious, "all", most) for ious in _IOU_COLUMNS),
            *(("Precision", every_iou, area, most) for area in _SIZES),
            *(("Recall", every_iou, "all", limit) for limit in _LIMITS),
            *(("Recall", every_iou, area, most) for area in _SIZES),
        ]
        lines = []
        for metric, ious, area, limit in rows:
            is_recall = metric == "Recall"
            table = self.recall[_LIMITS.index(limit)] if is_recall else self.precision
            value = _average(table[list(_AREAS).index(area), _IOU_COLUMNS[ious]])
            setting = f"IoU={ious:9} | area={area:>6} | maxDets={limit:3}"
            lines.append(f" Average {metric:10} (A{metric[0]}) @[ {setting} ] = {value:.3f}")
        return "\n".join(lines)


class CocoAccumulator:
    def __init__(self, classes: int) -> None:
        self._truths = np.zeros((len(_AREAS), classes), np.int64)
        self._detections = [np.empty(0, _DETECTION)]

    def add(self, boxes: Boxes, truth: Truth, crowds: Truth | None = None) -> None:
        """Add an image's detections, which must be sorted best first.

        A detection that matches no truth but lies in one of the `crowds` does not count.
        """
        ranks = _rank_within_class(boxes.classes)
        kept = ranks < MAX_DETECTIONS
        boxes, ranks = boxes.take(kept), ranks[kept]
        labels = truth if crowds is None else np.concatenate([truth, crowds])
        label_classes = labels[:, 4].astype(np.int64)
        is_crowd = np.arange(len(labels)) >= len(truth)
        found, wanted = (to_pixels(each, boxes.image_size) for each in (boxes.boxes, labels))

        counted = _is_in_area_ranges(wanted) & ~is_crowd
        ious = compute_ious(found, wanted, is_crowd) * (boxes.classes[:, None] == label_classes)
        true, matched = _match(ious, counted, is_crowd)
        detections = np.empty(len(boxes), _DETECTION)
        detections["class_id"], detections["score"] = boxes.classes, boxes.scores
        detections["rank"], detections["true"] = ranks, true
        detections["false"] = ~matched & _is_in_area_ranges(found).T[..., None]
        self._detections.append(detections)
        np.add.at(self._truths.T, label_classes, counted.T)

    def merge(self, other: Self) -> Self:
        self._detections += other._detections
        self._truths += other._truths
        return self

    def report(self) -> CocoReport:
        detections, classes = np.concatenate(self._detections), self._truths.shape[1]
        detections = detections[np.lexsort((-detections["score"], detections["class_id"]))]
        by_class = np.split(detections, np.searchsorted(detections["class_id"], range(1, classes)))
        precision = np.full((*_MATCHES_SHAPE, classes), np.nan)
        recall = np.full((len(_LIMITS), *precision.shape), np.nan)
        curves = np.full((classes, len(_RECALL_LEVELS)), np.nan)
        for (class_id, own), area in product(enumerate(by_class), range(len(_AREAS))):
            if truths := self._truths[area, class_id]:
                true, false = own["true"][:, area], own["false"][:, area]
                hits = (t[t | f] for t, f in zip(true.T, false.T, strict=True))
                by_iou = np.array([_sample_curve(each, truths) for each in hits])
                precision[area, :, class_id] = by_iou.mean(1)
                if area == 0:
                    curves[class_id] = by_iou[0]
                found = [true[own["rank"] < limit].sum(0) for limit in _LIMITS]
                recall[:, area, :, class_id] = np.array(found) / truths
        return CocoReport(precision, recall, curves, self._truths.copy())


def _rank_within_class(classes: NDArray[np.int64]) -> NDArray[np.int64]:
    order = classes.argsort(kind="stable")
    ranks = np.empty(len(classes), np.int64)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return ranks


def to_pixels(boxes: NDArray[Any], size: tuple[int, int]) -> Floats:
    """Return each box's top left and bottom right corner in pixels, clipped to the image."""
    centre, half = boxes[:, :2].astype(np.float64), boxes[:, 2:4] / 2
    return np.stack([centre - half, centre + half], 1).clip(0, 1) * size


def _compute_areas(corners: Floats) -> Floats:
    return (corners[:, 1] - corners[:, 0]).prod(1)


def _is_in_area_ranges(corners: Floats) -> Mask:
    areas = _compute_areas(corners)
    return np.array([(least <= areas) & (areas <= most) for least, most in _AREAS.values()])


def compute_ious(found: Floats, wanted: Floats, is_crowd: Mask | np.bool_ = np.False_) -> Floats:
    """Return every pair's IoU. For a crowd, it is the share of the detection that lies inside."""
    width, height = (
        np.minimum.outer(found[:, 1, axis], wanted[:, 1, axis])
        - np.maximum.outer(found[:, 0, axis], wanted[:, 0, axis])
        for axis in (0, 1)
    )
    overlap = width.clip(min=0) * height.clip(min=0)
    union = _compute_areas(found)[:, None] + ~is_crowd * (_compute_areas(wanted) - overlap)
    return overlap / union.clip(min=np.finfo(np.float64).tiny)


def _match(ious: Floats, counted: Mask, is_crowd: Mask) -> tuple[Mask, Mask]:
    """Give each detection in turn the free label that it overlaps most, preferring counted labels.

    All area ranges and IoU thresholds are matched at once. For each detection and each of those,
    return whether it matched a counted label, and whether it matched any label.
    """
    true, matched = np.zeros((2, len(ious), *_MATCHES_SHAPE), np.bool_)
    free = np.ones((*_MATCHES_SHAPE, ious.shape[1]), np.bool_)
    is_near = ious >= _IOU_THRESHOLDS[0]
    for row in np.flatnonzero(is_near.any(1)):
        near = np.flatnonzero(is_near[row])[::-1]  # Of two equal overlaps, the later label wins.
        allowed = free[..., near] & (ious[row, near] >= _IOU_THRESHOLDS[:, None])
        preference = allowed * (ious[row, near] + counted[:, None, near])
        area, threshold = np.nonzero(allowed.any(-1))
        chosen = near[preference.argmax(-1)[area, threshold]]
        matched[row, area, threshold] = True
        true[row, area, threshold] = counted[area, chosen]
        free[area, threshold, chosen] = is_crowd[chosen]  # A crowd can match many detections.
    return true, matched


def _sample_curve(hits: Mask, truths: int) -> Floats:
    """Return the precision at COCO's recall levels. `hits` is in order of falling score."""
    found = np.arange(1, hits.sum() + 1)
    precision = np.append(found / (np.flatnonzero(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(found / truths, _RECALL_LEVELS)]


def _average(values: Floats) -> float:
    """Return the mean of the values that are not NaN. If there are none, COCO reports -1."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else -1.0
