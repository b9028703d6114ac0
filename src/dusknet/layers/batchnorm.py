"""[batchnorm]: batch norm on its own."""

import torch
from torch import Tensor, nn

from dusknet.layers.base import Layer, Layout, Site
from dusknet.layers.weighted import Normalization


class BatchNorm(Layer):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.bias = nn.Parameter(torch.zeros(site.input.channels))
        self.norm = Normalization(site.input.channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.bias, "linear")

    def stored(self, layout: Layout) -> list[Tensor]:
        return [self.bias] * layout.batchnorm_bias + self.norm.stored()
