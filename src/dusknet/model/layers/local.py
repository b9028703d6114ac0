"""[local]: a convolution with its own filters at each location."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dusknet.formats.options import Positive
from dusknet.model.layers.base import BuildContext, Layer, Shape, WeightsLayout
from dusknet.model.layers.weighted import init_weights
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class LocalOptions:
    filters: Positive = 1
    size: Positive = 1
    stride: Positive = 1
    pad: bool = False
    activation: Activation = "logistic"


class Local(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(LocalOptions)
        self._padding = ((o.size - 1) // 2, o.size // 2) * 2 if o.pad else (0, 0, 0, 0)
        reach = 1 if o.pad else o.size
        self._sides = [max(0, (side - reach) // o.stride + 1) for side in context.input[1:]]
        locations, window = math.prod(self._sides), context.input.channels * o.size**2
        self.weight = init_weights(context, (locations, o.filters, window), window)
        self.bias = nn.Parameter(torch.zeros(o.filters, locations))

    def forward(self, x: Tensor) -> Tensor:
        o = self.options
        windows = F.unfold(F.pad(x, self._padding), o.size, stride=o.stride)
        y = torch.bmm(self.weight.to(x.dtype), windows.permute(2, 1, 0)).permute(2, 1, 0)
        return activate((y + self.bias.to(x.dtype)).unflatten(2, self._sides), o.activation)

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [self.bias, self.weight]

    def list_decayed(self) -> list[Tensor]:
        return [self.weight]

    def count_flops(self, output: Shape) -> int:
        return 2 * self.weight.numel()
