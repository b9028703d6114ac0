"""`ConvSpec`, which describes a fused convolution to the kernels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.kernels.buffers import round_up

PadValue = Literal[0, -1]
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
MAX_ACTIVATION, MAX_WEIGHT = 255, 127  # The largest integers of an int8 layer.


class Quantization(NamedTuple):
    """How unsigned bytes stand for floats: x = scale * (byte - zero_point)."""

    scale: float
    zero_point: int = 0


class Rounding(NamedTuple):
    """Makes a GPU's kernel round as fp16 training does.

    Each sum of the convolution becomes fp16(magnitude * sum) - mean before the epilogue applies.
    The output is also rounded to fp16 before `bits_affine` applies.
    """

    mean: Floats  # This is batch norm's running mean.
    magnitude: Floats | None = None  # A binary filter has one, which is its mean absolute weight.


@dataclass(frozen=True, eq=False)
class ConvSpec:
    """A convolution and its epilogue: y = activation(scale * convolution + bias) + residual."""

    weight: NDArray[np.bool_ | np.int8 | np.int16 | np.float32]
    """The shape is (filters, size, size, channels). A binary convolution has Boolean weights."""
    scale: Floats
    """A factor for each filter. It is never negative, because its sign is moved into `weight`."""
    bias: Floats
    stride: tuple[int, int]
    padding: int
    slope: float = 1.0  # The default activation is max(z, slope * z).
    pad_value: PadValue = 0  # A binary convolution pads its input with this value.
    activation: str | None = None
    """The name of an activation to use instead of the default. Binary convolutions have none."""
    head_activation: Floats | None = None
    """Rows a, b and c, one column per filter, of a head's activation a * sigmoid(z) + b * z + c."""
    slope_after_add: float = 1.0  # With a residual, the sum y then becomes max(y, slope * y).
    bits_affine: Floats | None = None
    """Rows a and b, one column per filter. A binary layer with a residual then packs a * y + b."""
    rounding: Rounding | None = None
    depthwise: bool = False
    pool_size: int = 1
    """The size of a max pool after the activation, with stride 2 and Darknet's default padding."""
    groups: int = 1
    dilation: int = 1
    earlier: tuple["ConvSpec", ...] = ()
    """The convolutions that run before this one, in one step. Their own `earlier` is ignored."""
    input_quantization: Quantization | None = None
    """Set for an int8 convolution, which convolves bytes less their zero point with int8 weights.
    Its `scale` includes the scales of both."""
    residual_quantization: Quantization | None = None  # Set if an int8 layer adds bytes.
    output_quantization: Quantization | None = None  # Set if a float or int8 layer writes bytes.

    @property
    def chain(self) -> tuple["ConvSpec", ...]:
        return *self.earlier, self

    @property
    def binary(self) -> bool:
        return self.weight.dtype == np.bool_

    @property
    def int8(self) -> bool:
        return self.weight.dtype == np.int8

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def size(self) -> int:
        return self.weight.shape[1]

    @property
    def extent(self) -> int:
        """The side of the input that one window spans."""
        return self.dilation * (self.size - 1) + 1

    # A GPU keeps one copy of the weights for each `ConvSpec` object, so these two are cached.
    @cached_property
    def without_padding(self) -> "ConvSpec":
        return replace(self, padding=0)

    @cached_property
    def with_paired_channels(self) -> "ConvSpec":
        """An int8 convolution with its weights as 16-bit numbers, each of two adjacent channels."""
        even = np.pad(self.weight, [(0, 0)] * 3 + [(0, self.weight.shape[3] % 2)])
        return replace(self, weight=np.ascontiguousarray(even).view(np.int16))

    def pack_weights(self) -> Ints:
        """Pack binary weights into (filters, int32 words), in the same bit order as the input."""
        packed = np.packbits(self.weight.astype(np.bool_, copy=False), axis=-1, bitorder="little")
        to_whole_words = [(0, 0)] * 3 + [(0, -packed.shape[-1] % 4)]
        words = np.ascontiguousarray(np.pad(packed, to_whole_words)).view("<i4")
        return words.reshape(self.count, -1)

    def infer_output_size(self, height: int, width: int) -> tuple[int, int]:
        growth = 2 * self.padding - self.extent
        return (height + growth) // self.stride[0] + 1, (width + growth) // self.stride[1] + 1

    def __str__(self) -> str:
        stride = self.stride[0] if self.stride[0] == self.stride[1] else self.stride
        kind = " depthwise" if self.depthwise else " grouped" if self.groups > 1 else ""
        return f"{self.size}x{self.size}/{stride}{kind}{' dilated' if self.dilation > 1 else ''}"


def pad_filters(by_filter: NDArray[Any], multiple: int) -> NDArray[Any]:
    """Pad the last axis, which indexes the filters, with zeros up to a multiple of `multiple`."""
    *others, count = by_filter.shape
    padded = np.zeros((*others, round_up(count, multiple)), by_filter.dtype)
    padded[..., :count] = by_filter
    return padded
