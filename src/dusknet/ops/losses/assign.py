"""Truths laying claim to the slots of a detection grid, without a loop over either.

Truth is (N, capacity, 5): x, y, w, h and class, ended by a row whose x is 0. Several truths may
claim one slot. The result then depends on their order, so claims keep it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.ops.boxes import iou


@dataclass(frozen=True)
class Assignments:
    """Fixed-size (N, claims) columns, in which `valid` marks the claims really made."""

    slot: Tensor
    truth: Tensor
    valid: Tensor
    slots: int

    def then(self, later: "Assignments") -> "Assignments":
        pairs = (self.slot, later.slot), (self.truth, later.truth), (self.valid, later.valid)
        slot, truth, valid = (torch.cat(pair, 1) for pair in pairs)
        return Assignments(slot, truth, valid, self.slots)

    @property
    def kind(self) -> Tensor:
        return torch.where(self.valid, self.truth[..., 4].long(), 0)

    def first(self) -> Tensor:
        """Which claims are the first on their slot."""
        return self._foremost(-torch.arange(self.slot.shape[1], device=self.slot.device))

    def last(self) -> Tensor:
        return self._foremost(torch.arange(self.slot.shape[1], device=self.slot.device))

    def sum_by_slot(self, values: Tensor, chosen: Tensor) -> Tensor:
        """Add up the chosen claims' rows of `values` into (N, slots, row length)."""
        sums = values.new_zeros((len(values), self.slots, values.shape[2]))
        at = self.slot[..., None].expand_as(values)
        return sums.scatter_add_(1, at, torch.where(chosen[..., None], values, 0))

    def any_by_slot(self, chosen: Tensor) -> Tensor:
        return self.sum_by_slot(chosen[..., None].float(), chosen)[..., 0] > 0

    def _foremost(self, rank: Tensor) -> Tensor:
        absent = -self.slot.shape[1]
        rank = torch.where(self.valid, rank, absent)
        best = rank.new_full((len(rank), self.slots), absent)
        best.scatter_reduce_(1, self.slot, rank, "amax")
        return self.valid & (best.gather(1, self.slot) == rank)


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[n, index[n]]` for every image n."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))


def mask_truths(truth: Tensor, classes: int) -> Tensor:
    listed = (truth[..., 0] == 0).cumsum(1) == 0
    return listed & (truth[..., 4] >= 0) & (truth[..., 4] < classes)


def find_best_truths(boxes: Tensor, truth: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """For each box, its best IoU with a real truth of its image, and that truth."""
    overlaps = iou(boxes[:, None], truth[:, :, None])
    best, which = torch.where(real[..., None], overlaps, 0).max(1)
    return best, pick(truth, which)


def focal_class_delta(scores: Tensor, own: Tensor) -> Tensor:
    """Darknet's `focal_loss=1`: the plain error, weighted by how wrong the true class is."""
    p = (scores * own).sum(-1, keepdim=True) + 1e-15
    return (own.float() - scores) * (1 - p) * (1 - p - 2 * p * p.log()) / 2


def one_hot(kind: Tensor, classes: int) -> Tensor:
    """F.one_hot, less its range check, which would wait for the device."""
    return kind[..., None] == torch.arange(classes, device=kind.device)
