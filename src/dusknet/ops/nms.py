"""Greedy non-maximum suppression for a whole batch at once."""

import torch
from torch import Tensor

from dusknet.ops.boxes import distance_penalty, iou


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, thresh: float, beta: float | None = None
) -> Tensor:
    """The indices of the boxes that no better survivor of their group overlaps by over `thresh`.

    They come by group, then best first. With `beta`, the overlap is IoU less the distance penalty
    to that power.
    """
    by_score = scores.argsort(descending=True, stable=True)
    groups, by_group = groups[by_score].sort(stable=True)
    order = by_score[by_group]
    boxes = boxes[order]
    tile = 256 if boxes.device.type == "cpu" else 2048  # bounds the memory of comparing all pairs
    keep = torch.ones_like(order, dtype=torch.bool)

    def suppresses(better: Tensor | slice, worse: slice) -> Tensor:
        a, b = boxes[better][:, None], boxes[worse][None]
        overlap = iou(a, b) if beta is None else iou(a, b) - distance_penalty(a, b) ** beta
        return (overlap > thresh) & (groups[better][:, None] == groups[worse][None])

    for start in range(0, len(order), tile):
        here = slice(start, start + tile)
        # Only the tile's first group can have begun earlier.
        begun = int(torch.searchsorted(groups, groups[start]))
        survivors = begun + keep[begun:start].nonzero()[:, 0]
        for earlier in survivors.split(tile):
            keep[here] &= ~suppresses(earlier, here).any(0)
        keep[here] = _settle(suppresses(here, here).triu(1), keep[here])
    return order[keep]


def _settle(suppresses: Tensor, allowed: Tensor) -> Tensor:
    """Greedy suppression as a fixed point: each round settles at least one more box for good."""
    keep = allowed
    while True:
        revised = allowed & ~(suppresses & keep[:, None]).any(0)
        if torch.equal(revised, keep):
            return revised
        keep = revised
