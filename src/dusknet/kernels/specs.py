"""What the kernels are asked to compute."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dusknet.kernels.buffers import pack_words, round_up

PadValue = Literal[0, -1]
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class ConvSpec:
    """y = max(z, slope * z) + residual, where z = gain * convolution + bias."""

    weight: NDArray[np.bool_] | Floats
    """(filters, size, size, channels). Booleans are signs, and take a map of signs."""
    scale: Floats
    """Never negative: a filter's signs are flipped instead."""
    bias: Floats
    stride: tuple[int, int]
    padding: int
    slope: float = 1.0
    pad_value: PadValue = 0
    """What signs are padded with."""
    activation: str | None = None
    """An activation in place of the slope, for float filters alone."""
    head_activation: Floats | None = None
    """Likewise: rows a, b and c, for each filter's a * sigmoid(z) + b * z + c."""
    depthwise: bool = False
    """Each filter reads its own channel."""

    @property
    def binary(self) -> bool:
        return self.weight.dtype == np.bool_

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def size(self) -> int:
        return self.weight.shape[1]

    def words(self) -> Ints:
        """(filters, words): each filter's signs in the order of a window's."""
        return pack_words(self.weight.astype(np.bool_, copy=False)).reshape(self.count, -1)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        reach = 2 * self.padding - self.size
        return (height + reach) // self.stride[0] + 1, (width + reach) // self.stride[1] + 1

    def __str__(self) -> str:
        stride = self.stride[0] if self.stride[0] == self.stride[1] else self.stride
        return f"{self.size}x{self.size}/{stride}{' depthwise' * self.depthwise}"


def pad_filters(by_filter: NDArray[Any], multiple: int) -> NDArray[Any]:
    """With filters of zeros appended along the last axis, so that every tile is whole."""
    *others, count = by_filter.shape
    whole = np.zeros((*others, round_up(count, multiple)), by_filter.dtype)
    whole[..., :count] = by_filter
    return whole
