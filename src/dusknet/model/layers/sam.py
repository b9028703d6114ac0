"""[sam]: spatial attention, which multiplies the previous layer's output by an earlier layer's."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class SamOptions:
    from_: int
    activation: Activation = "linear"


class Sam(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(SamOptions)
        source = context.resolve("from", self.options.from_)
        self.sources += (source,)
        if context.shapes[source] != context.input:
            cause = f"cannot multiply {context.input} by layer {source}'s {context.shapes[source]}"
            raise context.section.make_error(cause, "from")

    def forward(self, attention: Tensor, x: Tensor) -> Tensor:
        return activate(x * attention, self.options.activation)
