"""Binarisation for training, and PyTorch versions of the kernels that work on packed bits.

Graph passes insert the `*_bits` functions. `kernels/buffers.py` describes the packing.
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
    """Replace each weight by its sign times its filter's mean magnitude. 0 counts as negative."""
    # In float64 the mean of equal magnitudes is exact, so binarising twice changes nothing.
    exact = None if weight.is_mps else torch.float64
    magnitude = weight.detach().abs().mean((1, 2, 3), keepdim=True, dtype=exact).to(weight.dtype)
    return straight_through(torch.where(weight > 0, magnitude, -magnitude), weight)


@primitive
def binarize_inputs(x: Tensor) -> Tensor:
    """Return the sign of `x`, with a gradient only where |x| < 1. Zero counts as positive."""
    return _Binarize.apply(x)


def pack_bits(x: Tensor) -> Tensor:
    bits = F.pad((x >= 0).long(), (0, 0, 0, 0, 0, -x.shape[1] % WORD)).unflatten(1, (-1, WORD))
    shifts = torch.arange(WORD, device=x.device)[:, None, None]
    return (bits << shifts).sum(2).int()


def unpack_bits(bits: Tensor) -> Tensor:
    """Expand every bit to a float, 1 or -1, including the unused bits of the last word."""
    shifts = torch.arange(WORD, device=bits.device)[:, None, None]
    return (bits[:, :, None] >> shifts & 1).flatten(1, 2).float() * 2 - 1


def pool_bits(bits: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    return pack_bits(max_pool(unpack_bits(bits), size, stride, padding))


def upsample_bits(bits: Tensor, factor: int) -> Tensor:
    return bits.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


def concat_bits(parts: list[Tensor]) -> Tensor:
    """Concatenate packed channels. Every tensor but the last must fill a whole number of words."""
    return torch.cat(parts, 1)


class _Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.where(x >= 0, x.new_ones(()), x.new_full((), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, ctx.saved_tensors[0], -1, 1)
