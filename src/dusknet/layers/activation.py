"""[activation]: an activation function on its own."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.layers.base import Layer, Site
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class ActivationOptions:
    activation: Activation = "linear"


class ActivationLayer(Layer):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.options = site.section.read(ActivationOptions)

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.options.activation)
