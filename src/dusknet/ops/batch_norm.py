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
    rolling: tuple[Tensor, Tensor],
    activation: Activation,
    training: bool,
) -> Tensor:
    """In training, normalise by the batch and move the `rolling` mean and variance toward it."""
    if not training:
        return activate(_normalize_in_pytorch(x, scale, bias, rolling, training), activation)
    if is_fused(x, activation, training):
        y = torch.empty_like(x, memory_format=torch.channels_last)
        return batch_norm_into([(0, y)], None, x, scale, bias, rolling, activation)[0]
    if is_fused(x, "linear", training):
        return activate(batch_norm(x, scale, bias, rolling, "linear", training), activation)
    return activate(_by_the_batch(x, scale, bias, rolling), activation)


def is_fused(x: Tensor, activation: Activation, training: bool) -> bool:
    """Whether our kernels do all of it."""
    suits = training and activation in _FUSED_ACTIVATIONS and x.dtype != torch.float64
    return suits and use_triton(x.device)


def batch_norm_into(
    outputs: Sequence[tuple[int, Tensor]],
    residual: Tensor | None,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    rolling: tuple[Tensor, Tensor],
    activation: Activation,
) -> tuple[Tensor, ...]:
    """`batch_norm` where it `is_fused`. Returns the outputs, filled and known to autograd.

    Each is channels-last, and receives as many channels as it has, from the one named beside it.
    With a `residual` to add, there must be one output, of all channels.
    """
    x = x.contiguous(memory_format=torch.channels_last)
    return _FusedBatchNorm.apply(x, scale, bias, residual, rolling, activation, outputs)


def recompute_in_backward(y: Tensor) -> AbstractContextManager[object]:
    """Within this, what would save a fused batch norm's output for backward computes it again."""
    maker: Any = y.grad_fn
    if getattr(maker, "_forward_cls", None) is not _FusedBatchNorm or maker.adds:
        return nullcontext()
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # checkpointing, say
        return nullcontext()
    start, shape, identity = maker.starts[y.output_nr], y.shape, id(y)

    def again() -> Tensor:
        from dusknet.kernels.triton.batch_norm import normalize
        from dusknet.kernels.triton.rows import empty_channels_last

        x, statistics = maker.saved_tensors
        anew = empty_channels_last(shape, x.dtype, x.device)
        normalize(x, statistics, maker.activation, None, [(start, anew)])
        return anew

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        return again if id(saved) == identity else partial(_intact, saved.detach(), saved._version)

    return saved_tensors_hooks(pack, lambda unpack: unpack())


def _intact(saved: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to whoever hooks its saving."""
    if saved._version != version:
        raise RuntimeError("a tensor that the backward pass needs has been changed in place")
    return saved


def _by_the_batch(x: Tensor, scale: Tensor, bias: Tensor, rolling: tuple[Tensor, Tensor]) -> Tensor:
    if x.numel() == len(scale):  # one value a channel, which PyTorch refuses
        return _by_the_batch(torch.cat([x, x]), scale, bias, rolling)[:1]
    mean, variance = (each.clone() for each in rolling)
    normal = _normalize_in_pytorch(x, scale, bias, (mean, variance), training=True)
    finite = (mean + variance).isfinite()  # one overflow would spoil them for good
    for kept, moved in zip(rolling, (mean, variance), strict=True):
        kept.copy_(moved.where(finite, kept))
    return normal


def _normalize_in_pytorch(
    x: Tensor, scale: Tensor, bias: Tensor, rolling: tuple[Tensor, Tensor], training: bool
) -> Tensor:
    if not x.is_mps:
        return F.batch_norm(x, *rolling, scale, bias, training, MOMENTUM, EPSILON)
    # On Apple GPUs, PyTorch up to 2.13 gives wrong gradients for a channels-last input, and may
    # abort if the input's type is not the parameters' (pytorch/pytorch#175189 and #178770).
    # The copy also resets strides that would pass for either layout, as those of 1x1 images do.
    plain = x.to(scale.dtype, memory_format=torch.contiguous_format, copy=True)
    return F.batch_norm(plain, *rolling, scale, bias, training, MOMENTUM, EPSILON).to(x.dtype)


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        rolling: tuple[Tensor, Tensor],
        activation: Activation,
        outputs: Sequence[tuple[int, Tensor]],
    ) -> tuple[Tensor, ...]:
        from dusknet.kernels.triton.batch_norm import batch_norm_forward

        statistics = batch_norm_forward(
            x, scale, bias, rolling, MOMENTUM, EPSILON, activation, residual, outputs
        )
        ctx.save_for_backward(x, statistics)
        ctx.activation, ctx.adds = activation, residual is not None
        ctx.starts, written = zip(*outputs, strict=True)
        return written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        from dusknet.kernels.triton.batch_norm import batch_norm_backward

        x, statistics = ctx.saved_tensors
        given = list(zip(ctx.starts, dys, strict=True))
        gradients = batch_norm_backward(given, x, statistics, ctx.activation)
        return *gradients, dys[0] if ctx.adds else None, None, None, None
