"""[normalization]: AlexNet's local response normalisation."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.formats.options import NonNegativeFloat, Positive
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class ResponseNormOptions:
    size: Positive = 5
    alpha: NonNegativeFloat = 1e-4
    """The factor on the sum of the squares. PyTorch's `alpha` multiplies their mean instead."""
    beta: float = 0.75
    kappa: NonNegativeFloat = 1.0


class ResponseNorm(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(ResponseNormOptions)

    def forward(self, x: Tensor) -> Tensor:
        o = self.options
        squares = F.pad(to_full_precision(x).square(), (0, 0, 0, 0, (o.size - 1) // 2, o.size // 2))
        sums = squares.unfold(1, o.size, 1).sum(-1)
        return (x * (o.kappa + o.alpha * sums) ** -o.beta).to(x.dtype)
