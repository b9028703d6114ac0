"""Batch norm followed by an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.support import use_triton
from dusknet.ops.activations import Activation, activate
from dusknet.ops.primitive import primitive

EPSILON = 1e-5
ROLLING_RATE = 0.01


@primitive
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    rolling: tuple[Tensor, Tensor],
    activation: Activation,
    training: bool,
) -> Tensor:
    """In training, normalise by the batch and move the `rolling` mean and variance toward it."""
    if not training:
        return activate(F.batch_norm(x, *rolling, scale, bias, eps=EPSILON), activation)
    if x.dtype == torch.float64 or not use_triton(x.device):
        return activate(_by_the_batch(x, scale, bias, rolling), activation)

    from dusknet.kernels.triton.activations import FUSED_ACTIVATIONS

    x = x.contiguous(memory_format=torch.channels_last)
    if activation in FUSED_ACTIVATIONS:
        return _FusedBatchNorm.apply(x, scale, bias, rolling, activation)
    return activate(_FusedBatchNorm.apply(x, scale, bias, rolling, "linear"), activation)


def _by_the_batch(x: Tensor, scale: Tensor, bias: Tensor, rolling: tuple[Tensor, Tensor]) -> Tensor:
    if x.numel() == len(scale):  # one value a channel, which PyTorch refuses
        return _by_the_batch(torch.cat([x, x]), scale, bias, rolling)[:1]
    mean, variance = (each.clone() for each in rolling)
    normal = F.batch_norm(x, mean, variance, scale, bias, True, ROLLING_RATE, EPSILON)
    finite = (mean + variance).isfinite()  # one overflow would spoil them for good
    for kept, moved in zip(rolling, (mean, variance), strict=True):
        kept.copy_(moved.where(finite, kept))
    return normal


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        rolling: tuple[Tensor, Tensor],
        activation: Activation,
    ) -> Tensor:
        from dusknet.kernels.triton.batch_norm import batch_norm_forward

        y, statistics = batch_norm_forward(
            x, scale, bias, rolling, ROLLING_RATE, EPSILON, activation
        )
        ctx.save_for_backward(x, scale, bias, statistics)
        ctx.activation = activation
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from dusknet.kernels.triton.batch_norm import batch_norm_backward

        x, scale, bias, statistics = ctx.saved_tensors
        return *batch_norm_backward(dy, x, scale, bias, statistics, ctx.activation), None, None
