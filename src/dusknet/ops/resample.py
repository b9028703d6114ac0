"""Max pooling, upsampling and antialiasing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.backend import use_triton
from dusknet.ops.primitive import primitive


@primitive
def max_pool(x: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    # Shapes are inferred with empty batches, for which a kernel cannot be launched.
    if x.numel() and x.dtype != torch.float64 and use_triton(x.device):
        from dusknet.kernels.triton.max_pool import LARGEST_WINDOW

        if size <= LARGEST_WINDOW and stride[0] == stride[1]:
            return _MaxPool.apply(x, size, stride[0], padding)

    before = padding // 2
    # PyTorch's own symmetric padding saves a copy, so use it if it gives the right output size.
    if before <= size // 2 and all(
        (side + padding - size) // step == (side + 2 * before - size) // step
        for side, step in zip(x.shape[2:], stride, strict=True)
    ):
        return F.max_pool2d(x, size, stride, before)
    padded = F.pad(x, (before, padding - before) * 2, value=-torch.inf)
    return F.max_pool2d(padded, size, stride)


@primitive
def upsample(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, (x.shape[2] * factor, x.shape[3] * factor))


def antialias(x: Tensor, kind: int, stride: tuple[int, int]) -> Tensor:
    """Blur and subsample: a 2x2 mean if `kind` is 2, or else the 3x3 binomial filter."""
    if kind != 2:  # The binomial filter equals two 2x2 means in a row.
        x = F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 1)
    return F.avg_pool2d(x, 2, stride)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, stride: int, padding: int) -> Tensor:
        from dusknet.kernels.triton.max_pool import max_pool_forward

        y, winners = max_pool_forward(x, size, stride, padding)
        ctx.save_for_backward(winners)
        ctx.geometry = x.shape, size, stride, padding
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from dusknet.kernels.triton.max_pool import max_pool_backward

        return max_pool_backward(dy, ctx.saved_tensors[0], *ctx.geometry), None, None, None
