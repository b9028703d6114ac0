"""[reorg3d]: space-to-depth. Unlike `pixel_unshuffle`, it orders channels by block offset first."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.formats.options import Positive
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class Reorg3dOptions:
    stride: Positive = 1
    reverse: bool = False


class Reorg3d(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(Reorg3dOptions)

    def forward(self, x: Tensor) -> Tensor:
        s, reverse = self.options.stride, self.options.reverse
        _, c, h, w = x.shape
        if c % s**2 if reverse else h % s or w % s:
            raise self.section.make_error(f"stride={s} does not divide {w} x {h} x {c}", "stride")
        if reverse:
            blocks = x.reshape(-1, s, s, c // s**2, h, w).permute(0, 3, 4, 1, 5, 2)
            return blocks.reshape(-1, c // s**2, h * s, w * s)
        blocks = x.reshape(-1, c, h // s, s, w // s, s).permute(0, 3, 5, 1, 2, 4)
        return blocks.reshape(-1, c * s**2, h // s, w // s)
