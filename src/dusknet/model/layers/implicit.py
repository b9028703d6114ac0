"""[implicit]: a learned constant, whatever the input."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.formats.options import NonNegativeFloat, Positive
from dusknet.model.layers.base import BuildContext, Layer, WeightsLayout
from dusknet.ops.primitive import primitive


@dataclass(frozen=True, kw_only=True)
class ImplicitOptions:
    filters: Positive = 128
    atoms: Positive = 1
    mean: float = 0.0
    std: NonNegativeFloat = 0.2
    """Despite its name, how far from the mean an initial value may be."""


class Implicit(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = context.section.read(ImplicitOptions)
        self.weight = context.new_weights((o.filters, o.atoms, 1), o.mean - o.std, o.mean + o.std)

    def forward(self, x: Tensor) -> Tensor:
        return _for_each_image(x, self.weight)

    def stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [self.weight]

    def decayed(self) -> list[Tensor]:
        return [self.weight]


@primitive
def _for_each_image(x: Tensor, values: Tensor) -> Tensor:
    return values.to(x.dtype).expand(len(x), *values.shape)
