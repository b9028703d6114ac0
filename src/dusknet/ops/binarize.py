"""The signs that binary and XNOR convolutions work on, as floats."""

from typing import Any

import torch
from torch import Tensor

from dusknet.ops.primitive import primitive
from dusknet.ops.straight_through import straight_through


def binarize_weights(weight: Tensor) -> Tensor:
    """Each weight's sign times its filter's mean magnitude. Zero counts as negative."""
    # Summed in doubles, the mean of equal magnitudes is exact, so packed weights stay as they are.
    exact = None if weight.is_mps else torch.float64
    magnitude = weight.detach().abs().mean((1, 2, 3), keepdim=True, dtype=exact).to(weight.dtype)
    return straight_through(torch.where(weight > 0, magnitude, -magnitude), weight)


@primitive
def binarize_inputs(x: Tensor) -> Tensor:
    """Signs, with a gradient only where |x| < 1. Zero counts as positive."""
    return _Signs.apply(x)


class _Signs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.where(x >= 0, x.new_ones(()), x.new_full((), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, ctx.saved_tensors[0], -1, 1)
