"""[sam]: spatial attention, the previous output times an earlier one."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.layers.base import Layer, Site
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class SamOptions:
    from_: int
    activation: Activation = "linear"


class Sam(Layer):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.options = site.section.read(SamOptions)
        source = site.resolve("from", self.options.from_)
        self.sources += (source,)
        if site.shapes[source] != site.input:
            cause = f"cannot multiply {site.input} by layer {source}'s {site.shapes[source]}"
            raise site.section.error(cause, "from")

    def forward(self, attention: Tensor, x: Tensor) -> Tensor:
        return activate(x * attention, self.options.activation)
