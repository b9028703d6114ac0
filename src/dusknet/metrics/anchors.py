"""Clustering box sizes into anchors, by k-means++ with 1 - IoU as the distance."""

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.float64]

_RESTARTS = 5
_MAX_ITERATIONS = 300
_MAX_SAMPLES = 50_000


def fit_anchors(sizes: Sizes, count: int, rng: np.random.Generator) -> tuple[Sizes, float]:
    """Return the anchors, smallest first, and the boxes' mean IoU with their best anchors."""
    sample = rng.permutation(sizes)[:_MAX_SAMPLES]
    tries = [_cluster(sample, _seed_centres(sample, count, rng)) for _ in range(_RESTARTS)]
    ious = [float(match_anchors(sizes, anchors)[0].mean()) for anchors in tries]
    best = tries[int(np.argmax(ious))]
    return best[best.prod(1).argsort()], max(ious)


def match_anchors(sizes: Sizes, anchors: Sizes) -> tuple[Sizes, NDArray[np.intp]]:
    """Return each box's IoU with its best anchor, and the index of that anchor."""
    parts = np.array_split(sizes, len(sizes) // _MAX_SAMPLES + 1)
    tables = (_shape_iou(part, anchors) for part in parts)
    ious, best = zip(*((table.max(1), table.argmax(1)) for table in tables), strict=True)
    return np.concatenate(ious), np.concatenate(best)


def _shape_iou(sizes: Sizes, anchors: Sizes) -> Sizes:
    overlap = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return overlap / (sizes.prod(1, keepdims=True) + anchors.prod(1) - overlap)


def _seed_centres(sizes: Sizes, count: int, rng: np.random.Generator) -> Sizes:
    anchors = rng.choice(sizes, 1)
    while len(anchors) < count:
        odds = (1 - _shape_iou(sizes, anchors).max(1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, rng.choice(sizes, p=odds / odds.sum())])
    return anchors


def _cluster(sizes: Sizes, anchors: Sizes) -> Sizes:
    for _ in range(_MAX_ITERATIONS):
        members = _shape_iou(sizes, anchors).argmax(1) == np.arange(len(anchors))[:, None]
        counts = members.sum(1, keepdims=True)
        moved = np.where(counts > 0, members @ sizes / np.maximum(counts, 1), anchors)
        if np.array_equal(moved, anchors):
            break
        anchors = moved
    return anchors
