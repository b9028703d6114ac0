"""The options of a layer that slides a window."""

from dataclasses import dataclass

from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.ops.antialias import antialias


@dataclass(frozen=True, kw_only=True)
class StridedOptions:
    stride: Positive = 1
    stride_x: Positive | None = None
    stride_y: Positive | None = None
    antialiasing: NonNegative = 0
    """Slide by one, and leave the stride to a blur afterwards."""

    @property
    def own_stride(self) -> tuple[int, int]:
        return (1, 1) if self.antialiasing else self._strides

    def blurred(self, y: Tensor) -> Tensor:
        return antialias(y, self.antialiasing, self._strides) if self.antialiasing else y

    @property
    def _strides(self) -> tuple[int, int]:
        return self.stride_y or self.stride, self.stride_x or self.stride
