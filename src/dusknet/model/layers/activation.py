"""[activation]: an activation function on its own."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class ActivationOptions:
    activation: Activation = "linear"


class ActivationLayer(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(ActivationOptions)

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.options.activation)
