"""Binarization for training, and the references of the operations on packed bits.

The compiler puts these in its graphs and runs a kernel for each. They are the kernels' references.
kernels/maps.py describes the packing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import WORD
from dusknet.ops.primitive import primitive
from dusknet.ops.resample import max_pool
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


def pack_bits(x: Tensor) -> Tensor:
    bits = F.pad((x >= 0).long(), (0, 0, 0, 0, 0, -x.shape[1] % WORD)).unflatten(1, (-1, WORD))
    return (bits << _places(x)).sum(2).int()


def unpack_bits(signs: Tensor) -> Tensor:
    """As floats, 1 and -1, spare bits included."""
    return (signs[:, :, None] >> _places(signs) & 1).flatten(1, 2).float() * 2 - 1


def pool_bits(signs: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    return pack_bits(max_pool(unpack_bits(signs), size, stride, padding))


def upsample_bits(signs: Tensor, factor: int) -> Tensor:
    return signs.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


def concat_bits(parts: list[Tensor]) -> Tensor:
    """Only the last part may have spare bits."""
    return torch.cat(parts, 1)


def _places(like: Tensor) -> Tensor:
    return torch.arange(WORD, device=like.device)[:, None, None]
