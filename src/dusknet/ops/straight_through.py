"""Autograd functions whose gradient is given explicitly instead of being derived."""

from typing import Any

import torch
from torch import Tensor


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return `value`, and send its gradient to `source` unchanged in the backward pass."""
    return _StraightThrough.apply(value.detach(), source)


def inject_delta(x: Tensor, delta: Tensor, cost: Tensor) -> Tensor:
    """Return `cost`, with its gradient with respect to `x` replaced by -`delta`."""
    return _InjectDelta.apply(x, delta, cost)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class _InjectDelta(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor, cost: Tensor) -> Tensor:
        ctx.save_for_backward(delta)
        return cost.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * -gradient, None, None
