"""Batch norm followed by an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.backend import use_triton
from dusknet.ops.activations import Activation, activate
from dusknet.ops.primitive import primitive

EPSILON = 1e-5
MOMENTUM = 0.01
_FUSED_ACTIVATIONS = "linear", "leaky", "relu", "logistic", "swish", "mish"


@primitive
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    activation: Activation,
    training: bool,
    *,
    momentum: float = MOMENTUM,
) -> Tensor:
    """Apply batch norm and the activation. Training updates the `running` mean and variance."""
    if not training:
        return activate(_normalize_in_pytorch(x, scale, bias, running, training), activation)
    if is_fused(x, activation, training):
        x = x.contiguous(memory_format=torch.channels_last)
        return _FusedBatchNorm.apply(x, scale, bias, running, activation, momentum)
    if is_fused(x, "linear", training):
        y = batch_norm(x, scale, bias, running, "linear", training, momentum=momentum)
        return activate(y, activation)
    return activate(_normalize_by_batch(x, scale, bias, running, momentum), activation)


def to_affine(scale: Tensor, bias: Tensor, running: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the gain and the offset for which inference's batch norm is `gain * x + offset`."""
    mean, gain, bias = stack_statistics(scale, bias, running)
    return gain, bias - gain * mean


def stack_statistics(scale: Tensor, bias: Tensor, running: tuple[Tensor, Tensor]) -> Tensor:
    """Return the three rows for which inference's batch norm is `(x - mean) * gain + bias`."""
    mean, variance = running
    return torch.stack([mean, scale * (variance + EPSILON).rsqrt(), bias])


def is_fused(x: Tensor, activation: Activation, training: bool) -> bool:
    """Whether the Triton kernels can compute both the batch norm and this activation."""
    suits = training and activation in _FUSED_ACTIVATIONS and x.dtype != torch.float64
    return suits and use_triton(x.device)


def _normalize_by_batch(
    x: Tensor, scale: Tensor, bias: Tensor, running: tuple[Tensor, Tensor], momentum: float
) -> Tensor:
    if x.numel() == len(scale):  # PyTorch refuses a batch with only one value per channel.
        return _normalize_by_batch(torch.cat([x, x]), scale, bias, running, momentum)[:1]
    mean, variance = (each.clone() for each in running)
    normal = _normalize_in_pytorch(
        x, scale, bias, (mean, variance), training=True, momentum=momentum
    )
    finite = (mean + variance).isfinite()  # An overflow must not reach the running statistics.
    for kept, moved in zip(running, (mean, variance), strict=True):
        kept.copy_(moved.where(finite, kept))
    return normal


def _normalize_in_pytorch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    training: bool,
    momentum: float = MOMENTUM,
) -> Tensor:
    if not x.is_mps:
        return F.batch_norm(x, *running, scale, bias, training, momentum, EPSILON)
    # On Apple GPUs, PyTorch up to 2.13 gives wrong gradients for a channels-last input, and may
    # abort if the input's type is not the parameters' (pytorch/pytorch#175189 and #178770).
    # `copy=True` is needed because a 1x1 image with channels-last strides counts as contiguous.
    copied = x.to(scale.dtype, memory_format=torch.contiguous_format, copy=True)
    return F.batch_norm(copied, *running, scale, bias, training, momentum, EPSILON).to(x.dtype)


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        running: tuple[Tensor, Tensor],
        activation: Activation,
        momentum: float,
    ) -> Tensor:
        from dusknet.kernels.triton.batch_norm import Normalized, finish_statistics, sum_moments

        statistics = finish_statistics(sum_moments(x), scale, bias, running, momentum, EPSILON)
        ctx.activation = activation
        ctx.save_for_backward(x, statistics)
        return Normalized(x, statistics, activation).materialize()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from dusknet.kernels.triton.batch_norm import sum_gradients

        x, statistics = ctx.saved_tensors
        gradient = sum_gradients(x, [(0, dy)], statistics, ctx.activation)
        return gradient.materialize(), gradient.dscale, gradient.dbias, None, None, None
