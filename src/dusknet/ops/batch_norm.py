"""Batch norm followed by an activation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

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
        y = torch.empty_like(x, memory_format=torch.channels_last)
        return batch_norm_into([(0, y)], None, x, scale, bias, running, activation, momentum)[0]
    if is_fused(x, "linear", training):
        y = batch_norm(x, scale, bias, running, "linear", training, momentum=momentum)
        return activate(y, activation)
    return activate(_normalize_by_batch(x, scale, bias, running, momentum), activation)


def is_fused(x: Tensor, activation: Activation, training: bool) -> bool:
    """Whether the Triton kernels can compute both the batch norm and this activation."""
    suits = training and activation in _FUSED_ACTIVATIONS and x.dtype != torch.float64
    return suits and use_triton(x.device)


def batch_norm_into(
    outputs: Sequence[tuple[int, Tensor]],
    residual: Tensor | None,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    activation: Activation,
    momentum: float | None,
    sum_activation: Activation = "linear",
) -> tuple[Tensor, ...]:
    """Write a Triton batch norm's result into `outputs`, and return them attached to autograd.

    `is_fused` must be true. Each output is (start, channels-last tensor), and the tensor gets the
    result's channels from index `start` on. A `residual` requires a single, full-size output, and
    the sum then gets `sum_activation`, which is linear or relu. With no `momentum`, the layer is
    frozen: it normalises by the `running` statistics, and has no backward pass.
    """
    x = x.contiguous(memory_format=torch.channels_last)
    return _FusedBatchNorm.apply(
        x, scale, bias, residual, running, activation, sum_activation, momentum, outputs
    )


def recompute_in_backward(y: Tensor) -> AbstractContextManager[object]:
    """Return a context in which a Triton batch norm's output `y` is recomputed, not saved."""
    node: Any = y.grad_fn
    if getattr(node, "_forward_cls", None) is not _FusedBatchNorm or node.has_residual:
        return nullcontext()
    # Do not override saved-tensor hooks that are already active, such as those of checkpointing.
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return nullcontext()
    start, shape, identity = node.starts[y.output_nr], y.shape, id(y)

    def recompute() -> Tensor:
        from dusknet.kernels.triton.batch_norm import normalize
        from dusknet.kernels.triton.rows import empty_channels_last

        x, statistics, _ = node.saved_tensors
        out = empty_channels_last(shape, x.dtype, x.device)
        normalize(x, statistics, node.activation, None, [(start, out)])
        return out

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if id(saved) == identity:
            return recompute
        return partial(_check_unchanged, saved.detach(), saved._version)

    return saved_tensors_hooks(pack, lambda unpack: unpack())


def _check_unchanged(saved: Tensor, version: int) -> Tensor:
    """Return `saved`, or raise if it has changed. Saved-tensor hooks disable autograd's check."""
    if saved._version != version:
        raise RuntimeError("a tensor that the backward pass needs has been changed in place")
    return saved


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
        residual: Tensor | None,
        running: tuple[Tensor, Tensor],
        activation: Activation,
        sum_activation: Activation,
        momentum: float | None,
        outputs: Sequence[tuple[int, Tensor]],
    ) -> tuple[Tensor, ...]:
        from dusknet.kernels.triton.batch_norm import measure_statistics, normalize

        if momentum is None:
            mean, variance = running
            statistics = torch.stack([mean, scale * (variance + EPSILON).rsqrt(), bias])
        else:
            statistics = measure_statistics(x, scale, bias, running, momentum, EPSILON)
        normalize(x, statistics, activation, residual, outputs, sum_activation)
        ctx.activation, ctx.has_residual = activation, residual is not None
        ctx.starts, written = zip(*outputs, strict=True)
        ctx.save_for_backward(x, statistics, written[0] if sum_activation == "relu" else None)
        return written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        from dusknet.kernels.triton.batch_norm import batch_norm_backward

        x, statistics, rectified = ctx.saved_tensors
        if rectified is not None:
            dys = (torch.ops.aten.threshold_backward(dys[0], rectified, 0),)
        given = list(zip(ctx.starts, dys, strict=True))
        gradients = batch_norm_backward(given, x, statistics, ctx.activation)
        return *gradients, dys[0] if ctx.has_residual else None, None, None, None, None, None
