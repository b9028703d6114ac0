"""[maxpool]: the maximum of each window, or of each group of channels."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.formats.options import NonNegative, Positive, Unsupported
from dusknet.model.layers.base import BuildContext, Layer, StridedOptions
from dusknet.ops.resample import max_pool


@dataclass(frozen=True, kw_only=True)
class MaxPoolOptions(StridedOptions):
    size: Positive | None = None
    """The window's size, which defaults to the stride."""
    padding: NonNegative | None = None
    """The total padding along each axis, split between its two ends. It defaults to `size` - 1."""
    maxpool_depth: bool = False
    """If set, pool across channels instead of pixels, leaving `out_channels` channels."""
    out_channels: Positive = 1
    maxpool_zero_nonmax: Unsupported[bool] = False


class MaxPool(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(MaxPoolOptions)
        self.size = o.size or o.stride
        self.padding = self.size - 1 if o.padding is None else o.padding
        if o.maxpool_depth and context.input.channels % o.out_channels:
            cause = f"out_channels must divide the {context.input.channels} input channels"
            raise context.section.make_error(cause, "out_channels")
        if o.maxpool_depth and o.antialiasing:
            cause = "antialiasing is not supported together with maxpool_depth"
            raise context.section.make_error(cause, "antialiasing")

    def forward(self, x: Tensor) -> Tensor:
        o = self.options
        if o.maxpool_depth:
            return x.unflatten(1, (x.shape[1] // o.out_channels, o.out_channels)).max(1).values
        return o.blur(max_pool(x, self.size, o.window_stride, self.padding))

    def extra_repr(self) -> str:
        return f"{self.size}x{self.size}/{self.options.stride}"
