"""Anchors that suit a set of boxes: k-means++ with 1 - IoU as the distance."""

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.float64]

_RESTARTS = 5
_MOST_ROUNDS = 300
_MOST_SAMPLES = 50_000


def fit_anchors(sizes: Sizes, count: int, rng: np.random.Generator) -> tuple[Sizes, float]:
    """Anchors from smallest to largest, and the boxes' mean IoU with their best one."""
    sample = rng.permutation(sizes)[:_MOST_SAMPLES]
    tries = [_cluster(sample, _spread_out(sample, count, rng)) for _ in range(_RESTARTS)]
    fits = [float(match_anchors(sizes, anchors)[0].mean()) for anchors in tries]
    best = tries[int(np.argmax(fits))]
    return best[best.prod(1).argsort()], max(fits)


def match_anchors(sizes: Sizes, anchors: Sizes) -> tuple[Sizes, NDArray[np.intp]]:
    """Each box's IoU with its best anchor, and that anchor."""
    parts = np.array_split(sizes, len(sizes) // _MOST_SAMPLES + 1)
    tables = (_similarity(part, anchors) for part in parts)
    fits, best = zip(*((table.max(1), table.argmax(1)) for table in tables), strict=True)
    return np.concatenate(fits), np.concatenate(best)


def _similarity(sizes: Sizes, anchors: Sizes) -> Sizes:
    shared = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return shared / (sizes.prod(1, keepdims=True) + anchors.prod(1) - shared)


def _spread_out(sizes: Sizes, count: int, rng: np.random.Generator) -> Sizes:
    anchors = rng.choice(sizes, 1)
    while len(anchors) < count:
        odds = (1 - _similarity(sizes, anchors).max(1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, rng.choice(sizes, p=odds / odds.sum())])
    return anchors


def _cluster(sizes: Sizes, anchors: Sizes) -> Sizes:
    for _ in range(_MOST_ROUNDS):
        members = _similarity(sizes, anchors).argmax(1) == np.arange(len(anchors))[:, None]
        counts = members.sum(1, keepdims=True)
        moved = np.where(counts > 0, members @ sizes / np.maximum(counts, 1), anchors)
        if np.array_equal(moved, anchors):
            break
        anchors = moved
    return anchors
