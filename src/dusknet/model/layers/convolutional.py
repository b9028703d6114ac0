"""[convolutional]: a float, int8 or binary convolution, with batch norm and an activation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive, Unsupported, UnsupportedInTraining
from dusknet.model.layers.base import BuildContext, Int8Options, StridedOptions, WeightsLayout
from dusknet.model.layers.weighted import WeightedLayer, WeightedOptions
from dusknet.ops.batch_norm import is_fused
from dusknet.ops.binary import binarize_inputs, binarize_weights
from dusknet.ops.convolve import ConvBlock, Geometry, convolve
from dusknet.ops.int8 import fake_quantize, fake_quantize_weights


@dataclass(frozen=True, kw_only=True)
class ConvolutionalOptions(Int8Options, WeightedOptions, StridedOptions):
    filters: Positive = 1
    size: Positive = 1
    groups: Positive = 1
    dilation: Positive = 1
    pad: bool = False
    """If set, pad by half the kernel size and ignore `padding`."""
    padding: NonNegative = 0
    binary: bool = False
    xnor: bool = False
    flipped: bool = False
    """If set, the weights file stores the weights transposed, with the filters as the last axis."""
    share_index: int | None = None
    """The index of an earlier convolution whose weights this layer shares."""
    cbn: bool = False
    """Cross mini-batch norm. It runs as plain batch norm, so training needs `subdivisions=1`."""
    coordconv: Unsupported[bool] = False
    assisted_excitation: UnsupportedInTraining[float] = 0
    sway: UnsupportedInTraining[bool] = False
    rotate: UnsupportedInTraining[bool] = False
    stretch: UnsupportedInTraining[bool] = False
    stretch_sway: UnsupportedInTraining[bool] = False
    grad_centr: UnsupportedInTraining[bool] = False
    reverse: UnsupportedInTraining[float] = 0
    smooth: UnsupportedInTraining[float] = 0


class Convolutional(WeightedLayer):
    # `angle` acts only with `sway` or `stretch_sway`, and no fork uses `dot`.
    ignored_options = ("bin_output", "stream", "wait_stream", "angle", "dot")

    def __init__(self, context: BuildContext, options: ConvolutionalOptions | None = None) -> None:
        o = options or context.section.read(ConvolutionalOptions)
        if o.cbn:
            o = replace(o, batch_normalize=True)
        channels = context.input.channels
        if channels % o.groups or o.filters % o.groups:
            cause = f"groups={o.groups} must divide both {channels} inputs and {o.filters} filters"
            raise context.section.make_error(cause, "groups")
        super().__init__(context, o, (o.filters, channels // o.groups, o.size, o.size))
        self.options = o
        self.binary_weights = o.binary or o.xnor
        self.trains_real_weights = False  # The network sets this, for `binarize_after`.
        if o.quantization and not self.can_be_int8:
            cause = (
                "int8_scale is not supported in binary layers, or in groups that are not depthwise"
            )
            raise context.section.make_error(cause, "int8_scale")
        if o.share_index is not None:
            self._share_with(context.earlier[context.resolve("share_index", o.share_index)])

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.options.groups == len(self.weight) * self.weight.shape[1]

    @property
    def can_be_int8(self) -> bool:
        return not self.binary_weights and (self.options.groups == 1 or self.is_depthwise)

    @property
    def geometry(self) -> Geometry:
        o = self.options
        dilation = o.dilation if o.size > 1 else 1
        padding = dilation * (o.size // 2 if o.pad else o.padding)
        return Geometry(o.window_stride, padding, dilation, o.groups)

    def forward(self, x: Tensor, run_block: Callable[[ConvBlock], Tensor] | None = None) -> Tensor:
        """Run the layer. In training, `run_block` takes over if Triton can fuse the batch norm."""
        o, norm = self.options, self.norm
        x = binarize_inputs(x) if o.xnor else x
        x = fake_quantize(x, o.quantization) if o.quantization else x
        if run_block and norm and not o.antialiasing:
            if torch.is_autocast_enabled(x.device.type):  # Autocast does not reach into the block.
                x = x.to(torch.get_autocast_dtype(x.device.type))
            frozen = not (norm.training or torch.is_grad_enabled())
            if is_fused(x, self.activation, norm.training or frozen):
                parameters = self.get_effective_weight(), norm.scale, self.bias
                statistics = (norm.mean, norm.variance), norm.momentum, frozen
                block = ConvBlock(x, *parameters, self.geometry, self.activation, *statistics)
                return run_block(block)
        return o.blur(super().forward(x))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, self.geometry)

    def get_effective_weight(self) -> Tensor:
        if self.options.quantization:
            return fake_quantize_weights(self.weight)
        is_binary = self.binary_weights and not (self.trains_real_weights and self.training)
        return binarize_weights(self.weight) if is_binary else self.weight

    def check_trainable(self, subdivisions: int) -> None:
        self.options.check_trainable(self.section)
        super().check_trainable(subdivisions)
        if self.options.cbn and subdivisions > 1:
            cause = (
                "cbn=1 pools batch statistics over subdivisions, which is not supported in "
                "training; write batch_normalize=1 in its place, which reads the same weights"
            )
            raise self.section.make_error(cause, "cbn")

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        if self.options.share_index is not None:
            return []
        weight = self.weight.permute(1, 2, 3, 0) if self.options.flipped else self.weight
        return [self.bias, *self.list_norm_tensors(), weight]

    def extra_repr(self) -> str:
        o = self.options
        groups = f"/{o.groups}" if o.groups > 1 else ""
        kind = " xnor" if o.xnor else " binary" if o.binary else " int8" if o.quantization else ""
        return f"{o.filters}{groups}{kind} filters, {o.size}x{o.size}/{o.stride}, {o.activation}"

    def _share_with(self, owner: object) -> None:
        if not (
            isinstance(owner, Convolutional)
            and owner.weight.shape == self.weight.shape
            and (owner.norm is None) == (self.norm is None)
        ):
            cause = "share_index must name a convolution with the same filters, size and batch norm"
            raise self.section.make_error(cause, "share_index")
        self.weight, self.bias, self.norm = owner.weight, owner.bias, owner.norm
