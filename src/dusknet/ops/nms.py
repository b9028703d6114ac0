"""Thresholding and greedy non-maximum suppression (NMS), for a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

from dusknet.formats.boxes import BoxArrays
from dusknet.kernels.backend import NmsKernel
from dusknet.ops.boxes import distance_penalty, iou


def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    thresh: float,
    overlap: float,
    beta: float | None,
    agnostic: bool = False,
    kernel: NmsKernel | None = None,
) -> list[BoxArrays]:
    """Return each image's boxes that score above `thresh` and survive NMS.

    `boxes` is (N, boxes, 4) and `scores` is (N, boxes, classes). An `overlap` of 0 turns NMS off.
    With `agnostic`, a box also suppresses boxes of other classes.
    """
    passes = (scores > thresh) & boxes.isfinite().all(-1, keepdim=True)
    image, box_id, class_id = passes.nonzero(as_tuple=True)
    columns = [image, boxes[image, box_id], scores[image, box_id, class_id], class_id, box_id]
    if overlap > 0:
        groups = image if agnostic else image * scores.shape[2] + class_id
        kept = nms(columns[1], columns[2], groups, overlap, beta, kernel)
        columns = [column[kept] for column in columns]

    owner, box, score, class_ids, box_ids = (column.cpu().numpy() for column in columns)
    order = np.lexsort((class_ids, -score, owner))
    by_image = np.split(order, np.searchsorted(owner[order], range(1, len(scores))))
    return [(box[rows], score[rows], class_ids[rows], box_ids[rows]) for rows in by_image]


def nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    thresh: float,
    beta: float | None = None,
    kernel: NmsKernel | None = None,
) -> Tensor:
    """Run NMS within each group. Return the survivors' indices, sorted by group and then score.

    A box is dropped if a better surviving box overlaps it by more than `thresh`. With `beta`, the
    overlap is IoU - distance_penalty ** beta, as in DIoU-NMS.
    """
    by_score = scores.argsort(descending=True, stable=True)
    groups, by_group = groups[by_score].sort(stable=True)
    order = by_score[by_group]
    return order[(kernel or suppress_in_tiles)(boxes[order], groups, thresh, beta)]


def suppress_in_tiles(boxes: Tensor, groups: Tensor, thresh: float, beta: float | None) -> Tensor:
    """Return a mask of the survivors among boxes that are sorted by group, and then best first."""
    tile = 256 if boxes.device.type == "cpu" else 2048  # Tiles limit the IoU matrix's size.
    keep = torch.ones_like(groups, dtype=torch.bool)

    def suppresses(better: Tensor | slice, worse: slice) -> Tensor:
        a, b = boxes[better][:, None], boxes[worse][None]
        overlap = iou(a, b) if beta is None else iou(a, b) - distance_penalty(a, b) ** beta
        return (overlap > thresh) & (groups[better][:, None] == groups[worse][None])

    for start in range(0, len(boxes), tile):
        here = slice(start, start + tile)
        # Boxes are sorted by group, so earlier tiles can share only this tile's first group.
        group_start = int(torch.searchsorted(groups, groups[start]))
        survivors = group_start + keep[group_start:start].nonzero()[:, 0]
        for earlier in survivors.split(tile):
            keep[here] &= ~suppresses(earlier, here).any(0)
        keep[here] = _suppress_in_tile(suppresses(here, here).triu(1), keep[here])
    return keep


def _suppress_in_tile(suppresses: Tensor, allowed: Tensor) -> Tensor:
    """Return a mask of the boxes that greedy NMS keeps. Each round settles one box or more."""
    keep = allowed
    while True:
        revised = allowed & ~(suppresses & keep[:, None]).any(0)
        if torch.equal(revised, keep):
            return revised
        keep = revised
