"""[upsample]: nearest-neighbour upsampling. A negative stride sums blocks of pixels instead."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer
from dusknet.ops.resample import upsample


@dataclass(frozen=True, kw_only=True)
class UpsampleOptions:
    stride: int = 2
    scale: float = 1.0


class Upsample(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(UpsampleOptions)
        if self.options.stride == 0:
            raise context.section.make_error("stride must not be 0", "stride")

    def forward(self, x: Tensor) -> Tensor:
        stride, scale = self.options.stride, self.options.scale
        y = upsample(x, stride) if stride > 0 else F.avg_pool2d(x, -stride, divisor_override=1)
        return y if scale == 1 else y * scale

    def extra_repr(self) -> str:
        return f"{self.options.stride}x"
