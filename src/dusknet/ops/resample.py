"""Max pooling, upsampling and antialiasing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.backend import use_triton
from dusknet.ops.primitive import primitive

# From this size on, a window's maximum is found along its rows and then down its columns.
_SMALLEST_SEPARATED_WINDOW = 5
_LARGEST_WINDOW = 32  # The kernels unroll their loop along a window's row.


@primitive
def max_pool(x: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    if _uses_kernels(x) and size <= _LARGEST_WINDOW:
        from dusknet.kernels.triton.resample import Window

        down, across = (Window(size, step, padding) for step in stride)
        if size < _SMALLEST_SEPARATED_WINDOW:
            return _MaxPool.apply(x, (down, across))
        single = Window(1, 1, 0)
        return _MaxPool.apply(_MaxPool.apply(x, (single, across)), (down, single))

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
    if x.requires_grad and _uses_kernels(x):
        return _Upsample.apply(x, factor)
    return F.interpolate(x, (x.shape[2] * factor, x.shape[3] * factor))


def antialias(x: Tensor, kind: int, stride: tuple[int, int]) -> Tensor:
    """Blur and subsample: a 2x2 mean if `kind` is 2, or else the 3x3 binomial filter."""
    if kind != 2:  # The binomial filter equals two 2x2 means in a row.
        x = F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 1)
    return F.avg_pool2d(x, 2, stride)


def _uses_kernels(x: Tensor) -> bool:
    # Shapes are inferred with empty batches, for which a kernel cannot be launched.
    return x.numel() > 0 and x.dtype != torch.float64 and use_triton(x.device)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: Any) -> Tensor:
        from dusknet.kernels.triton.resample import max_pool_forward

        y, winners = max_pool_forward(x, windows)
        ctx.save_for_backward(winners)
        ctx.shape, ctx.windows = x.shape, windows
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        from dusknet.kernels.triton.resample import max_pool_backward

        return max_pool_backward(dy, ctx.saved_tensors[0], ctx.shape, ctx.windows), None


class _Upsample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        from dusknet.kernels.triton.resample import upsample_forward

        ctx.factor = factor
        return upsample_forward(x, factor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        from dusknet.kernels.triton.resample import upsample_backward

        return upsample_backward(dy, ctx.factor), None
