"""[cost]: a loss on its input, which it passes on unchanged."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dusknet.devices import full_precision
from dusknet.layers.base import LossLayer, Progress, Site

_MASKED = -1234  # the truth value that `type=masked` leaves out


@dataclass(frozen=True, kw_only=True)
class CostOptions:
    type: Literal["sse", "masked", "smooth", "L1"] = "sse"
    scale: float = 1.0
    """Multiplies the gradient but not the cost."""
    smooth: float = 0.0
    """Label smoothing."""


class Cost(LossLayer):
    ignored_options = ("ratio",)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.options = site.section.read(CostOptions)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def delta(self, x: Tensor, truth: Tensor, progress: Progress) -> tuple[Tensor, Tensor]:
        o = self.options
        truth = truth.reshape(x.shape)
        error = truth * (1 - o.smooth) + o.smooth / x[0].numel() - full_precision(x)
        if o.type == "masked":
            error = torch.where(truth == _MASKED, 0, error)
        if o.type == "L1":
            delta, cost = torch.where(error > 0, 1.0, -1.0), error.abs()
        elif o.type == "smooth":
            delta = error.clamp(-1, 1)
            cost = delta * (2 * error - delta)
        else:
            delta, cost = error, error.square()
        return o.scale * delta, cost.sum()
