"""[deconvolutional]: a transposed convolution."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, Shape, WeightsLayout
from dusknet.model.layers.weighted import WeightedLayer, WeightedOptions


@dataclass(frozen=True, kw_only=True)
class DeconvolutionalOptions(WeightedOptions):
    filters: Positive = 1
    size: Positive = 1
    stride: Positive = 1
    pad: bool = False
    """If set, trim half the kernel size from each edge of the output and ignore `padding`."""
    padding: NonNegative = 0


class Deconvolutional(WeightedLayer):
    def __init__(self, context: BuildContext) -> None:
        o = context.section.read(DeconvolutionalOptions)
        super().__init__(context, o, (o.filters, context.input.channels, o.size, o.size))
        self.options, self._input = o, context.input

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        o = self.options
        weight = weight.transpose(0, 1).to(x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        return F.conv_transpose2d(x, weight, bias, o.stride, o.size // 2 if o.pad else o.padding)

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [self.bias, *self.list_norm_tensors(), self.weight.transpose(0, 1)]

    def count_flops(self, output: Shape) -> int:
        return super().count_flops(self._input)
