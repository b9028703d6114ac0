"""Concatenating and slicing channels in training, with channels-last gradients.

PyTorch's own slicing gives a channels-first gradient, which earlier layers would have to convert.
"""

from typing import Any

import torch
from torch import Tensor


def concat_into(whole: Tensor, parts: list[Tensor]) -> Tensor:
    """Write `torch.cat(parts, 1)` into `whole`, without copying tensors that are already there."""
    return _ConcatInto.apply([whole], *parts)  # The list hides `whole` from autograd.


def channel_slice(x: Tensor, start: int, stop: int) -> Tensor:
    if stop - start == x.shape[1]:
        return x
    return _ChannelSlice.apply(x, start, stop) if x.requires_grad else x[:, start:stop]


class _ConcatInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[Tensor], *parts: Tensor) -> Tensor:
        ctx.channels = [part.shape[1] for part in parts]
        (whole,) = hidden
        for target, part in zip(whole.split(ctx.channels, 1), parts, strict=True):
            if target.data_ptr() != part.data_ptr():
                target.copy_(part)
        return whole

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *dy.split(ctx.channels, 1)


class _ChannelSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int, stop: int) -> Tensor:
        ctx.shape, ctx.channels = x.shape, slice(start, stop)
        return x[:, start:stop].clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = torch.empty(
            ctx.shape, dtype=dy.dtype, device=dy.device, memory_format=torch.channels_last
        )
        dx.zero_()[:, ctx.channels] = dy
        return dx, None, None
