"""Max pooling with Darknet's padding: a total, of which the smaller half comes first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.support import use_triton
from dusknet.ops.primitive import primitive


@primitive
def max_pool(x: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    if x.requires_grad and x.dtype != torch.float64 and use_triton(x.device):
        from dusknet.kernels.triton.max_pool import LARGEST_WINDOW

        if size <= LARGEST_WINDOW and stride[0] == stride[1]:
            return _MaxPool.apply(x, size, stride[0], padding)

    before = padding // 2
    # PyTorch pads both ends alike, which saves a copy whenever it gives as many windows.
    if before <= size // 2 and all(
        (side + padding - size) // step == (side + 2 * before - size) // step
        for side, step in zip(x.shape[2:], stride, strict=True)
    ):
        return F.max_pool2d(x, size, stride, before)
    padded = F.pad(x, (before, padding - before) * 2, value=-torch.inf)
    return F.max_pool2d(padded, size, stride)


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
