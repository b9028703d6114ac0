"""The assignment of truths to the cells and anchors of a detection grid.

A truth's centre decides its cell, in `assign_cells`. Its shape decides its anchors: see
model/layers/yolo.py for [yolo], and ops/losses/region.py for [region]. `Assignments` keeps the
truths in order, because the order decides the delta when several share an anchor of one cell.
For [yolo], a GPU normally runs kernels/triton/yolo_delta.py instead of this module.

`truth` is (N, capacity, 5): x, y, w, h and class id. A row whose x is 0 ends an image's list.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.ops.boxes import iou
from dusknet.ops.grid import Grid


@dataclass(frozen=True)
class Assignments:
    """Each image's (anchor position, truth) pairs. `valid` is false for unused entries."""

    position: Tensor
    truth: Tensor
    valid: Tensor
    positions: int

    def concat(self, later: "Assignments") -> "Assignments":
        position = torch.cat([self.position, later.position], 1)
        truth = torch.cat([self.truth, later.truth], 1)
        valid = torch.cat([self.valid, later.valid], 1)
        return Assignments(position, truth, valid, self.positions)

    @property
    def class_id(self) -> Tensor:
        return torch.where(self.valid, self.truth[..., 4].long(), 0)

    def first(self) -> Tensor:
        """Return a mask of the assignments that are the first at their anchor position."""
        order = torch.arange(self.valid.shape[1], device=self.valid.device)
        return self._mask_highest(-order)

    def last(self) -> Tensor:
        order = torch.arange(self.valid.shape[1], device=self.valid.device)
        return self._mask_highest(order)

    def sum_by_position(self, values: Tensor, mask: Tensor) -> Tensor:
        """Sum the rows of `values` that `mask` selects into (N, positions, row length)."""
        sums = values.new_zeros((len(values), self.positions, values.shape[2]))
        at = self.position[..., None].expand_as(values)
        return sums.scatter_add_(1, at, torch.where(mask[..., None], values, 0))

    def any_by_position(self, mask: Tensor) -> Tensor:
        return self.sum_by_position(mask[..., None].float(), mask)[..., 0] > 0

    def _mask_highest(self, rank: Tensor) -> Tensor:
        absent = -self.position.shape[1]
        rank = torch.where(self.valid, rank, absent)
        best = rank.new_full((len(rank), self.positions), absent)
        best.scatter_reduce_(1, self.position, rank, "amax")
        return self.valid & (best.gather(1, self.position) == rank)


def assign_cells(truth: Tensor, grid: Grid) -> Tensor:
    """Return the indices of the anchors in each truth's grid cell, as (N, truths, anchors)."""
    column = (truth[..., 0] * grid.columns).long().clamp(0, grid.columns - 1)
    row = (truth[..., 1] * grid.rows).long().clamp(0, grid.rows - 1)
    first = (row * grid.columns + column) * len(grid.anchors)
    return first[..., None] + torch.arange(len(grid.anchors), device=truth.device)


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[n, index[n]]` for every image n."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))


def mask_truths(truth: Tensor, classes: int) -> Tensor:
    """Return a mask of the rows of `truth` that are not padding and have a valid class id."""
    listed = (truth[..., 0] == 0).cumsum(1) == 0
    return listed & (truth[..., 4] >= 0) & (truth[..., 4] < classes)


def find_best_truths(boxes: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """For each box, return its highest IoU with a valid truth, and the truth that gives it."""
    overlaps = iou(boxes[:, None], truth[:, :, None])
    best, which = torch.where(valid[..., None], overlaps, 0).max(1)
    return best, pick(truth, which)


def one_hot(class_id: Tensor, classes: int) -> Tensor:
    """Do what `F.one_hot` does without its range check, which would synchronise with the GPU."""
    return class_id[..., None] == torch.arange(classes, device=class_id.device)
