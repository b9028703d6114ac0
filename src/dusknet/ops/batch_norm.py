"""Batch norm followed by an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.support import use_triton
from dusknet.ops.activations import Activation, activate

EPSILON = 1e-5
ROLLING_RATE = 0.01


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    rolling: tuple[Tensor, Tensor],
    activation: Activation,
    training: bool,
) -> Tensor:
    """In training, normalise by the batch and move the `rolling` mean and variance toward it."""
    if not (training and x.dtype != torch.float64 and use_triton(x.device)):
        normal = F.batch_norm(x, *rolling, scale, bias, training, ROLLING_RATE, EPSILON)
        return activate(normal, activation)

    from dusknet.kernels.triton.activations import FUSED_ACTIVATIONS

    x = x.contiguous(memory_format=torch.channels_last)
    if activation in FUSED_ACTIVATIONS:
        return _FusedBatchNorm.apply(x, scale, bias, rolling, activation)
    return activate(_FusedBatchNorm.apply(x, scale, bias, rolling, "linear"), activation)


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
