"""[cost]: a layer that computes a loss on its input, and passes the input on unchanged."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.model.layers.base import MASKED, BuildContext, LossContext, LossLayer


@dataclass(frozen=True, kw_only=True)
class CostOptions:
    type: Literal["sse", "masked", "smooth", "L1"] = "sse"
    scale: float = 1.0
    """The factor on the gradient. It does not change the reported cost."""
    smooth: float = 0.0
    """The amount of label smoothing."""
    thresh: float = 0.0
    """A delta is set to 0 if its magnitude is below `thresh` / the number of inputs per image."""


class Cost(LossLayer):
    ignored_options = ("ratio", "noobj")  # `noobj` acts only with type=seg.

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(CostOptions)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        o = self.options
        truth = self.reshape_truth(x, truth)
        error = truth * (1 - o.smooth) + o.smooth / x[0].numel() - to_full_precision(x)
        if o.type == "masked":
            error = torch.where(truth == MASKED, 0, error)
        if o.type == "L1":
            delta, cost = torch.where(error > 0, 1.0, -1.0), error.abs()
        elif o.type == "smooth":
            delta = error.clamp(-1, 1)
            cost = delta * (2 * error - delta)
        else:
            delta, cost = error, error.square()
        if o.thresh:
            delta = delta.where(delta.abs() >= abs(o.thresh) / x[0].numel(), 0)
        return o.scale * delta, cost.sum()
