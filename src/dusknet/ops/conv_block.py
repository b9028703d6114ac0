"""A convolution, its batch norm and its activation as one operation, for training with Triton.

The reference is `convolve` followed by `batch_norm`. As one operation, the convolution can gather
batch norm's statistics in its epilogue, and finish batch norm's backward pass as it loads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.kernels.triton import batch_norm as kernels
from dusknet.kernels.triton.batch_norm import Moments, Normalized
from dusknet.kernels.triton.first_layer import FirstLayer
from dusknet.ops import conv_kernels
from dusknet.ops.batch_norm import EPSILON, stack_statistics
from dusknet.ops.convolve import ConvBlock
from dusknet.ops.master_weights import find_master

Outputs = Sequence[tuple[int, Tensor]]
"""Channels-last tensors, each with the index of the first of the block's channels that it holds."""
Gradients = tuple[Tensor | None, ...]


def run_conv_block(
    block: ConvBlock, outputs: Outputs, recompute_from: Normalized | None = None
) -> tuple[Sequence[Tensor], Normalized | None]:
    """Write the block's result to `outputs`, and return them attached to autograd.

    The last output must hold every channel. A tensor that is listed several times is written once,
    and returned as several tensors whose gradients are added inside the backward kernel.

    It also returns what the result can be recomputed from, if it can be. A later block that gets
    this as `recompute_from` does not keep its input for the backward pass.
    """
    # The block's tensors are passed again one by one, because autograd sees only those arguments.
    parameters = block.weight, block.scale, block.bias
    if conv_kernels.is_first_layer(block, len(outputs)):
        return _FirstBlock.apply(block, outputs, *parameters), None
    tensors = block.x, block.residual, *parameters
    z, statistics, *results = _Block.apply(block, outputs, recompute_from, *tensors)
    return results, Normalized(z, statistics, block.activation) if block.residual is None else None


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: ConvBlock, outputs: Outputs, recompute_from: Normalized | None, *_: Tensor
    ) -> tuple[Tensor, ...]:
        _save_options(ctx, block, outputs)
        weight = _cast_weight(block)
        z, moments = conv_kernels.convolve_and_sum(block, weight)
        statistics = _find_statistics(block, lambda: moments or kernels.sum_moments(z))
        distinct, results = _drop_repeats(outputs), _make_aliases(outputs)
        kernels.normalize(
            z, statistics, block.activation, block.residual, distinct, block.sum_activation
        )
        rectified = results[-1] if block.sum_activation == "relu" else None
        x, x_statistics, ctx.x_activation = recompute_from or (block.x, None, None)
        ctx.save_for_backward(x, x_statistics, weight, z, statistics, rectified)
        ctx.mark_non_differentiable(z, statistics)
        return z, statistics, *results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        x, x_statistics, weight, z, statistics, rectified = ctx.saved_tensors
        if x_statistics is not None:
            x = Normalized(x, x_statistics, ctx.x_activation)
        needs_dx, needs_dresidual, needs_dweight = ctx.needs_input_grad[3:6]
        merge = needs_dresidual or conv_kernels.fuses_backward(weight, ctx.geometry)
        dys = _list_used_outputs(ctx.starts, gradients[2:]) or [(0, torch.zeros_like(z))]
        dz = kernels.sum_gradients(z, dys, statistics, ctx.activation, merge, rectified)
        dx, compute_dweight = conv_kernels.convolve_backward(dz, x, weight, ctx.geometry, needs_dx)
        dresidual, dscale, dbias = dz.dys[0][1] if needs_dresidual else None, dz.dscale, dz.dbias
        dparameters = _accumulate_or_return(
            ctx, lambda: (compute_dweight() if needs_dweight else None, dscale, dbias)
        )
        return None, None, None, dx, dresidual, *dparameters


class _FirstBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: ConvBlock, outputs: Outputs, *_: Tensor) -> tuple[Tensor, ...]:
        _save_options(ctx, block, outputs)
        stride, padding = block.geometry.stride[0], block.geometry.padding
        layer = FirstLayer.prepare(block.x, _cast_weight(block), stride, padding)
        statistics = _find_statistics(block, layer.sum_moments)
        layer.normalize(statistics, block.activation, _drop_repeats(outputs))
        # The backward pass pads the image again, because keeping the padded copy costs memory.
        ctx.save_for_backward(block.x, layer.weight, statistics)
        return _make_aliases(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        x, weight, statistics = ctx.saved_tensors
        if not (dys := _list_used_outputs(ctx.starts, gradients)):
            return (None,) * 5
        layer = FirstLayer.prepare(x, weight, ctx.geometry.stride[0], ctx.geometry.padding)
        # This is the last layer of the backward pass, so run it on the main stream, whose cached
        # blocks can hold the large partial sums.
        dparameters = layer.compute_gradients(statistics, ctx.activation, dys)
        return None, None, *_accumulate_or_return(ctx, lambda: dparameters)


def _save_options(ctx: Any, block: ConvBlock, outputs: Outputs) -> None:
    ctx.set_materialize_grads(False)
    ctx.geometry, ctx.activation = block.geometry, block.activation
    ctx.starts, ctx.master = [start for start, _ in outputs], find_master(block.weight)
    ctx.parameters = (block.weight, block.scale, block.bias) if ctx.master else ()


def _cast_weight(block: ConvBlock) -> Tensor:
    master = find_master(block.weight)
    return (master.get_cast(block.weight) if master else block.weight).to(block.x.dtype)


def _drop_repeats(outputs: Outputs) -> Outputs:
    return list({id(out): (start, out) for start, out in outputs}.values())


def _make_aliases(outputs: Outputs) -> tuple[Tensor, ...]:
    # `.data` hides a concat's slice from autograd, which would refuse writes to the other slices.
    return tuple(out.data for _, out in outputs)


def _find_statistics(block: ConvBlock, sum_moments: Callable[[], Moments]) -> Tensor:
    scale, bias, running = block.scale, block.bias, block.running
    if block.frozen:
        return stack_statistics(scale, bias, running)
    return kernels.finish_statistics(sum_moments(), scale, bias, running, block.momentum, EPSILON)


def _list_used_outputs(starts: list[int], gradients: Gradients) -> Outputs:
    return [(start, dy) for start, dy in zip(starts, gradients, strict=True) if dy is not None]


def _accumulate_or_return(ctx: Any, compute: Callable[[], Gradients]) -> Gradients:
    """Return the parameters' gradients for autograd, unless master weights accumulate them."""
    if not ctx.master:
        return compute()
    ctx.master.accumulate(ctx.parameters, compute)
    return None, None, None
