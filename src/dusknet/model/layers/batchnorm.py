"""[batchnorm]: batch norm on its own."""

import torch
from torch import Tensor, nn

from dusknet.model.layers.base import BuildContext, Layer, WeightsLayout
from dusknet.model.layers.weighted import Normalization


class BatchNorm(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.bias = nn.Parameter(torch.zeros(context.input.channels))
        self.norm = Normalization(context.input.channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.bias, "linear")

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return (
            [self.bias, *self.norm.list_stored()]
            if layout.batchnorm_bias
            else self.norm.list_stored()
        )
