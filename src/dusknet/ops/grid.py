"""The grid of a detection head, and the conversion between its outputs and boxes.

A head's input is (N, anchors x entries, H, W), where the entries are x, y, w, h, objectness and the
class scores. The losses reshape it to (N, positions, entries). An anchor position is one anchor of
one cell, and its index is (row * W + column) * anchors + anchor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    anchors: Tensor
    """The anchors' widths and heights, as fractions of the image."""

    @property
    def positions(self) -> int:
        return self.rows * self.columns * len(self.anchors)

    def to_positions(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).unflatten(3, (len(self.anchors), -1)).flatten(1, 3)

    def from_positions(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.rows, self.columns, -1)).flatten(3).permute(0, 3, 1, 2)

    def decode(self, outputs: Tensor, squared: bool = False) -> Tensor:
        """Turn activated outputs into boxes. `squared` picks the size formula of `new_coords=1`."""
        column, row, anchor = self._locate(torch.arange(self.positions, device=outputs.device))
        x, y = (column + outputs[..., 0]) / self.columns, (row + outputs[..., 1]) / self.rows
        ratio = (2 * outputs[..., 2:4]).square() if squared else outputs[..., 2:4].exp()
        return torch.cat([x[..., None], y[..., None], ratio * anchor], -1)

    def encode(self, boxes: Tensor, position: Tensor, squared: bool = False) -> Tensor:
        """Invert `decode`: return the outputs that would predict `boxes` at these positions."""
        column, row, anchor = self._locate(position)
        x, y = boxes[..., 0] * self.columns - column, boxes[..., 1] * self.rows - row
        ratio = boxes[..., 2:4] / anchor
        size = ratio.sqrt() / 2 if squared else ratio.log()
        return torch.cat([x[..., None], y[..., None], size], -1)

    def _locate(self, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cell = position // len(self.anchors)
        return cell % self.columns, cell // self.columns, self.anchors[position % len(self.anchors)]


def normalize_anchors(sizes: Tensor, extent: tuple[int, int]) -> Tensor:
    """Divide (width, height) rows by `extent`, which is given as (height, width)."""
    return torch.stack([sizes[:, 0] / extent[1], sizes[:, 1] / extent[0]], 1)
