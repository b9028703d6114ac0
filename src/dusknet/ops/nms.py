"""Thresholding and greedy non-maximum suppression (NMS), for a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

from dusknet.formats.boxes import BoxArrays
from dusknet.ops.boxes import distance_penalty, iou


def select_boxes(
    boxes: Tensor, scores: Tensor, thresh: float, overlap: float, beta: float | None
) -> list[BoxArrays]:
    """Of (N, boxes, 4) and (N, boxes, classes), what passes the threshold and then NMS.

    An `overlap` of 0 turns NMS off.
    """
    passes = (scores > thresh) & boxes.isfinite().all(-1, keepdim=True)
    image, box_id, kind = passes.nonzero(as_tuple=True)
    columns = [image, boxes[image, box_id], scores[image, box_id, kind], kind, box_id]
    if overlap > 0:
        kept = nms(columns[1], columns[2], image * scores.shape[2] + kind, overlap, beta)
        columns = [column[kept] for column in columns]

    owner, box, score, kinds, box_ids = (column.cpu().numpy() for column in columns)
    order = np.lexsort((kinds, -score, owner))
    by_image = np.split(order, np.searchsorted(owner[order], range(1, len(scores))))
    return [(box[rows], score[rows], kinds[rows], box_ids[rows]) for rows in by_image]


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
