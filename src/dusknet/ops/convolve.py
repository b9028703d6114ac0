"""Float convolution, its two gradients, and the description of one fused with batch norm."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dusknet.ops.activations import Activation
from dusknet.ops.master_weights import MasterWeights, find_master
from dusknet.ops.primitive import primitive

_ONEDNN_BLOCK = 16
# A larger first layer would not fit in the shared memory of kernels/triton/first_layer.py.
_FIRST_LAYER_FILTERS, _FIRST_LAYER_CHANNELS, _FIRST_LAYER_SIZE = 64, 3, 8


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: int
    dilation: int = 1
    groups: int = 1


class ConvBlock(NamedTuple):
    """The arguments of sum_activation(activation(batch_norm(convolve(x))) + residual)."""

    x: Tensor
    weight: Tensor
    scale: Tensor
    bias: Tensor
    geometry: Geometry
    activation: Activation
    running: tuple[Tensor, Tensor]
    momentum: float
    frozen: bool  # A frozen block uses the running statistics, and has no backward pass.
    residual: Tensor | None = None
    sum_activation: Activation = "linear"  # It is linear or relu.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The output's shape."""
        stride, padding, dilation, _ = self.geometry
        growth = 2 * padding - dilation * (self.weight.shape[2] - 1) - 1
        sides = zip(self.x.shape[2:], stride, strict=True)
        height, width = ((side + growth) // step + 1 for side, step in sides)
        return len(self.x), len(self.weight), height, width

    def allocate(self, channels: int) -> Tensor:
        """Allocate a channels-last tensor with the output's pixels and this many channels."""
        images, _, height, width = self.shape
        shape, layout = (images, channels, height, width), torch.channels_last
        return torch.empty(shape, dtype=self.x.dtype, device=self.x.device, memory_format=layout)


@primitive
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolve in the dtype of `x`, casting the weight and bias to it."""
    if master := find_master(weight):
        return _Convolve.apply(x, weight, bias, geometry, master)
    if weight.requires_grad and torch.is_grad_enabled():
        x, geometry = _avoid_onednn_overrun(x, weight, geometry)
    return F.conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *geometry)


def fits_first_layer(weight: Tensor, geometry: Geometry) -> bool:
    """Whether training's kernel for a network's first layer takes a convolution of this shape."""
    (filters, channels, size, _), ((down, across), _, dilation, groups) = weight.shape, geometry
    is_narrow = filters <= _FIRST_LAYER_FILTERS and channels <= _FIRST_LAYER_CHANNELS
    return is_narrow and size <= _FIRST_LAYER_SIZE and down == across and dilation == groups == 1


def compute_input_gradient(dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return _convolve_backward(dy, x, weight, geometry, (True, False, False))[0]


def compute_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    x, geometry = _avoid_onednn_overrun(x, weight, geometry)
    return _convolve_backward(dy, x, weight, geometry, (False, True, False))[1]


def _avoid_onednn_overrun(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """On a CPU, apply the stride of a 1x1 convolution of under 16 channels by slicing.

    oneDNN corrupts memory when it computes the weight gradient of such a layer with a stride.
    """
    thin = weight.shape[1] < _ONEDNN_BLOCK and weight.shape[2:] == (1, 1) and not geometry.padding
    if not (thin and x.is_cpu):
        return x, geometry
    down, across = geometry.stride
    return x[..., ::down, ::across], geometry._replace(stride=(1, 1))


def _convolve_backward(
    dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: tuple[bool, bool, bool]
) -> tuple[Tensor, ...]:
    stride, padding, dilation, groups = geometry
    return torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, [padding] * 2, [dilation] * 2, False, [0, 0], groups, wanted
    )


class _Convolve(torch.autograd.Function):
    """A convolution whose parameters `master` casts, and whose gradients it accumulates."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        master: MasterWeights,
    ) -> Tensor:
        ctx.geometry, ctx.master = geometry, master
        ctx.parameters = (weight,) if bias is None else (weight, bias)
        weight, *biases = (master.get_cast(each).to(x.dtype) for each in ctx.parameters)
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, biases[0] if biases else None, *geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = dy.contiguous(memory_format=torch.channels_last)
        x, weight = ctx.saved_tensors
        operands = dy, x, weight, ctx.geometry
        dx = compute_input_gradient(*operands) if ctx.needs_input_grad[0] else None

        def compute() -> Iterator[Tensor]:
            yield compute_weight_gradient(*operands)
            if len(ctx.parameters) > 1:
                yield dy.sum((0, 2, 3), dtype=torch.float32)

        ctx.master.accumulate(ctx.parameters, compute)
        return dx, None, None, None, None
