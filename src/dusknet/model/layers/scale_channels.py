"""[scale_channels]: multiplies an earlier layer's output by scales from the previous layer."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer, Shape
from dusknet.ops.activations import Activation, activate


@dataclass(frozen=True, kw_only=True)
class ScaleChannelsOptions:
    from_: int
    activation: Activation = "linear"
    scale_wh: bool = False
    """If set, there is one scale for each pixel instead of one for each channel."""


class ScaleChannels(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(ScaleChannelsOptions)
        source = context.resolve("from", self.options.from_)
        self.sources += (source,)
        channels, height, width = context.shapes[source]
        needed = Shape(1, height, width) if self.options.scale_wh else Shape(channels, 1, 1)
        if context.input != needed:
            cause = f"scaling layer {source} takes {needed} scales, but they are {context.input}"
            raise context.section.make_error(cause, "from")

    def forward(self, scales: Tensor, x: Tensor) -> Tensor:
        return activate(x * scales, self.options.activation)
