"""[avgpool]: the mean of each channel."""

from torch import Tensor

from dusknet.model.layers.base import Layer


class AvgPool(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)
