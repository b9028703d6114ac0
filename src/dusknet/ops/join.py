"""Concatenation, where some parts have been written to their places already."""

from typing import Any

import torch
from torch import Tensor


def concat_into(whole: Tensor, parts: list[Tensor]) -> Tensor:
    """`torch.cat(parts, 1)`, in the memory of `whole`."""
    return _ConcatInto.apply([whole], *parts)  # in a list, which autograd does not look into


class _ConcatInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[Tensor], *parts: Tensor) -> Tensor:
        ctx.channels = [part.shape[1] for part in parts]
        (whole,) = hidden
        for place, part in zip(whole.split(ctx.channels, 1), parts, strict=True):
            if place.data_ptr() != part.data_ptr():
                place.copy_(part)
        return whole

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *dy.split(ctx.channels, 1)
