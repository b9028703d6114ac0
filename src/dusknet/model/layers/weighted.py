"""The part that convolutional and connected layers share: weights, bias and batch norm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dusknet.model.layers.base import BuildContext, Layer, Shape
from dusknet.ops.activations import Activation, activate
from dusknet.ops.batch_norm import batch_norm, is_fused

Writer = Callable[[Tensor, Tensor, Tensor, tuple[Tensor, Tensor], Activation], Tensor]
"""A replacement for the fused `batch_norm` that writes to the destinations of concat fusion."""


@dataclass(frozen=True, kw_only=True)
class WeightedOptions:
    activation: Activation = "logistic"
    batch_normalize: bool = False


class Normalization(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def forward(
        self, x: Tensor, bias: Tensor, activation: Activation, writer: Writer | None = None
    ) -> Tensor:
        running = self.mean, self.variance
        if writer is not None and is_fused(x, activation, self.training):
            return writer(x, self.scale, bias, running, activation)
        return batch_norm(x, self.scale, bias, running, activation, self.training)

    def stored(self) -> list[Tensor]:
        return [self.scale, self.mean, self.variance]


def initial_weights(
    context: BuildContext, shape: tuple[int, ...], inputs_to_each: int
) -> nn.Parameter:
    limit = math.sqrt(2 / inputs_to_each)
    return context.new_weights(shape, -limit, limit)


class WeightedLayer(Layer):
    """A linear map, then a bias or batch norm, then an activation.

    It computes in its input's precision, whatever the weights are kept in.
    """

    def __init__(
        self, context: BuildContext, options: WeightedOptions, shape: tuple[int, ...]
    ) -> None:
        super().__init__(context)
        self.activation: Activation = options.activation
        self.weight = initial_weights(context, shape, math.prod(shape[1:]))
        self.bias = nn.Parameter(torch.zeros(shape[0]))
        self.norm = Normalization(shape[0]) if options.batch_normalize else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def effective_weight(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor, writer: Writer | None = None) -> Tensor:
        weight = self.effective_weight()
        if self.norm is None:
            return activate(self.linear(x, weight, self.bias), self.activation)
        return self.norm(self.linear(x, weight, None), self.bias, self.activation, writer=writer)

    def statistics(self) -> list[Tensor]:
        return self.norm.stored() if self.norm else []

    def decayed(self) -> list[Tensor]:
        return [self.weight]

    def operations(self, output: Shape) -> int:
        return 2 * self.weight.numel() * output.height * output.width
