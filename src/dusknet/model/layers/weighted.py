"""The base class of convolutional and connected layers, with weights, bias and batch norm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dusknet.model.layers.base import BuildContext, Layer, Shape
from dusknet.ops.activations import Activation, activate
from dusknet.ops.batch_norm import MOMENTUM, batch_norm


@dataclass(frozen=True, kw_only=True)
class WeightedOptions:
    activation: Activation = "logistic"
    batch_normalize: bool = False


class Normalization(nn.Module):
    """Batch norm's scale and running statistics. The bias belongs to the enclosing layer."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.momentum = MOMENTUM
        self.scale = nn.Parameter(torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def forward(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        running = self.mean, self.variance
        return batch_norm(
            x, self.scale, bias, running, activation, self.training, momentum=self.momentum
        )

    def list_stored(self) -> list[Tensor]:
        return [self.scale, self.mean, self.variance]


def init_weights(context: BuildContext, shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    limit = math.sqrt(2 / fan_in)
    return context.create_weights(shape, -limit, limit)


class WeightedLayer(Layer):
    """A linear operation, a bias or batch norm, and an activation, all in the input's dtype."""

    def __init__(
        self, context: BuildContext, options: WeightedOptions, shape: tuple[int, ...]
    ) -> None:
        super().__init__(context)
        self.activation: Activation = options.activation
        self.weight = init_weights(context, shape, math.prod(shape[1:]))
        self.bias = nn.Parameter(torch.zeros(shape[0]))
        self.norm = Normalization(shape[0]) if options.batch_normalize else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def get_effective_weight(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        weight = self.get_effective_weight()
        if self.norm is None:
            return activate(self.linear(x, weight, self.bias), self.activation)
        return self.norm(self.linear(x, weight, None), self.bias, self.activation)

    def list_norm_tensors(self) -> list[Tensor]:
        return self.norm.list_stored() if self.norm else []

    def list_decayed(self) -> list[Tensor]:
        return [self.weight]

    def count_flops(self, output: Shape) -> int:
        return 2 * self.weight.numel() * output.height * output.width
