"""[local_avgpool]: the mean of each window. Size, stride and padding work as in [maxpool]."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class LocalAvgPoolOptions:
    stride: Positive = 1
    stride_x: Positive | None = None
    stride_y: Positive | None = None
    size: Positive | None = None
    padding: NonNegative | None = None


class LocalAvgPool(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = context.section.read(LocalAvgPoolOptions)
        self.size = o.size or o.stride
        self.stride = o.stride_y or o.stride, o.stride_x or o.stride
        self.padding = self.size - 1 if o.padding is None else o.padding
        if self.padding > 2 * (self.size - 1):
            raise context.section.make_error(
                "padding leaves a window with no pixel in it", "padding"
            )

    def forward(self, x: Tensor) -> Tensor:
        return self._pool(x) / self._pool(torch.ones_like(x[:, :1]))  # The mean excludes padding.

    def _pool(self, x: Tensor) -> Tensor:
        before = self.padding // 2
        return F.avg_pool2d(F.pad(x, (before, self.padding - before) * 2), self.size, self.stride)
