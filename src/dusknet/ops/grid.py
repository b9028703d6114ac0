"""The grid of a detection head.

A head's input is (N, anchors x entries, H, W), with the entries x, y, w, h, objectness and one a
class. The losses see it as slots: (N, H x W x anchors, entries), which is a channels-last view.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    anchors: Tensor
    """Widths and heights as fractions of the image."""

    @property
    def slots(self) -> int:
        return self.rows * self.columns * len(self.anchors)

    def to_slots(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).unflatten(3, (len(self.anchors), -1)).flatten(1, 3)

    def from_slots(self, slots: Tensor) -> Tensor:
        return slots.unflatten(1, (self.rows, self.columns, -1)).flatten(3).permute(0, 3, 1, 2)

    def decode(self, outputs: Tensor, squared: bool = False) -> Tensor:
        """Every slot's box, from its activated outputs. `squared` is `new_coords=1`."""
        column, row, anchor = self._place(torch.arange(self.slots, device=outputs.device))
        x, y = (column + outputs[..., 0]) / self.columns, (row + outputs[..., 1]) / self.rows
        times = (2 * outputs[..., 2:4]).square() if squared else outputs[..., 2:4].exp()
        return torch.cat([x[..., None], y[..., None], times * anchor], -1)

    def encode(self, boxes: Tensor, slot: Tensor, squared: bool = False) -> Tensor:
        """The outputs that would make these slots predict these boxes."""
        column, row, anchor = self._place(slot)
        x, y = boxes[..., 0] * self.columns - column, boxes[..., 1] * self.rows - row
        times = boxes[..., 2:4] / anchor
        size = times.sqrt() / 2 if squared else times.log()
        return torch.cat([x[..., None], y[..., None], size], -1)

    def home_slots(self, truth: Tensor) -> Tensor:
        """The slots of the cell that holds each truth's centre: (N, truths, anchors)."""
        column = (truth[..., 0] * self.columns).long().clamp(0, self.columns - 1)
        row = (truth[..., 1] * self.rows).long().clamp(0, self.rows - 1)
        first = (row * self.columns + column) * len(self.anchors)
        return first[..., None] + torch.arange(len(self.anchors), device=truth.device)

    def _place(self, slot: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cell = slot // len(self.anchors)
        return cell % self.columns, cell // self.columns, self.anchors[slot % len(self.anchors)]


def normalize_anchors(sizes: Tensor, extent: tuple[int, int]) -> Tensor:
    """Rows of width and height, as fractions of an `extent` given as height and width."""
    return torch.stack([sizes[:, 0] / extent[1], sizes[:, 1] / extent[0]], 1)
