"""[implicit]: a layer that outputs a learned constant, whatever its input is."""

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
    """Despite the name, initial values are uniform from `mean` - `std` to `mean` + `std`."""


class Implicit(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = context.section.read(ImplicitOptions)
        shape = o.filters, o.atoms, 1
        self.weight = context.create_weights(shape, o.mean - o.std, o.mean + o.std)

    def forward(self, x: Tensor) -> Tensor:
        return _expand_to_batch(x, self.weight)

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [self.weight]

    def list_decayed(self) -> list[Tensor]:
        return [self.weight]


@primitive
def _expand_to_batch(x: Tensor, values: Tensor) -> Tensor:
    return values.to(x.dtype).expand(len(x), *values.shape)
