"""[reorg]: YOLOv2's passthrough layer.

The output has the shape of space-to-depth, but its values are in a different order, because Darknet
swaps the input's and output's dimensions when indexing. Trained weights depend on that order.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive, Unsupported
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class ReorgOptions:
    stride: Positive = 1
    reverse: bool = False
    extra: NonNegative = 0
    """If set, the layer only flattens its input and appends this many zeros."""
    flatten: Unsupported[bool] = False


class Reorg(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(ReorgOptions)

    def forward(self, x: Tensor) -> Tensor:
        if self.options.extra:
            return F.pad(x.flatten(1), (0, self.options.extra))
        s = self.options.stride
        _, c, h, w = x.shape
        if c % (s * s) or (not self.options.reverse and (h % s or w % s)):
            raise self.section.make_error(f"stride={s} does not divide {w} x {h} x {c}", "stride")
        if self.options.reverse:
            blocks = x.reshape(-1, s, s, c // s**2, h, w).permute(0, 3, 4, 1, 5, 2)
            return blocks.reshape(-1, c // s**2, h * s, w * s)
        blocks = x.reshape(-1, c // s**2, h, s, w, s).permute(0, 3, 5, 1, 2, 4)
        return blocks.reshape(-1, c * s**2, h // s, w // s)
