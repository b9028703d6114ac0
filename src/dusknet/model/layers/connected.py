"""[connected]: a fully connected layer."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import Positive
from dusknet.model.layers.base import BuildContext, WeightsLayout
from dusknet.model.layers.weighted import WeightedLayer, WeightedOptions


@dataclass(frozen=True, kw_only=True)
class ConnectedOptions(WeightedOptions):
    output: Positive = 1


class Connected(WeightedLayer):
    def __init__(self, context: BuildContext, options: ConnectedOptions | None = None) -> None:
        options = options or context.section.read(ConnectedOptions)
        super().__init__(context, options, (options.output, math.prod(context.input)))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(x.dtype)
        return F.linear(x.flatten(1), weight.to(x.dtype), bias)[:, :, None, None]

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        weight = self.weight.T if layout.transposed else self.weight
        return [self.bias, weight, *self.list_norm_tensors()]
