"""Binding a convolution to its buffers: the part of a job that every kernel sets up alike."""

from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import allocate, include_halo
from dusknet.kernels.cpu.codegen import WIDTH, divide_up
from dusknet.kernels.cpu.conv_job import Job, Lines
from dusknet.kernels.cpu.int8 import QuantizationParams
from dusknet.kernels.cpu.jobs import Buffer
from dusknet.kernels.cpu.vectors import FEATURES
from dusknet.kernels.specs import ConvSpec, Floats, pad_filters

_NAMES = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+neon": "NEON"}
INSTRUCTIONS = next((name for flag, name in _NAMES.items() if flag in FEATURES), "baseline")
CACHE_LINE = 16  # In floats.
_ALIASING_CHANNELS = 128
# A network that is compiled for several batch sizes keeps one copy of its rearranged weights.
_weight_cache: WeakKeyDictionary[ConvSpec, dict[Hashable, Tensor]] = WeakKeyDictionary()

Offsets = NDArray[np.intp]


class Prepared(NamedTuple):
    name: str
    kernel: Any
    job: Job
    parts: int  # The most chunks that the job should be cut into.


class BoundConv:
    """A convolution and its buffers. A buffer on the meta device is one inside a chain."""

    def __init__(
        self,
        conv: ConvSpec,
        x: Tensor,
        residual: Tensor | None,
        out: Tensor | None,
        bits: Tensor | None,
    ) -> None:
        self.conv, self.x, self.residual, self.out, self.bits = conv, x, residual, out, bits
        self.height, self.width = conv.infer_output_size(*x.shape[2:])
        # A word of four bytes is multiplied in the time that a float is.
        per_pixel = conv.weight.size if conv.depthwise or not conv.int8 else conv.weight.size // 4
        self.products = len(x) * self.height * self.width * per_pixel
        self.activation = conv.activation if conv.head_activation is None else "head"
        self.has_bytes = conv.int8 or conv.output_quantization is not None
        self.constants: list[Tensor] = []  # The arrays whose addresses the job holds.

    def count_pixels_per_vector(self) -> int:
        """Return how many adjacent output pixels fill one vector exactly, or else 1.

        A kernel can treat those n pixels as one pixel with n times the filters.
        """
        count, outputs = self.conv.count, (self.residual, self.out)
        is_float = self.bits is None and not self.has_bytes
        if not is_float or WIDTH % count or self.width % (WIDTH // count):
            return 1
        return WIDTH // count if all(y is None or y.stride(3) == count for y in outputs) else 1

    def make_job(
        self, name: str, block: int, lay_out: Callable[[], Tensor], pixels: int = 1
    ) -> Job:
        """Set up a kernel that takes `block` filters at a time, and `pixels` pixels in a vector.

        `lay_out` arranges the weights for it, and the result is cached under the kernel's `name`.
        """

        def widen(buffer: Buffer) -> Buffer:
            return buffer._replace(column=buffer.column * pixels)

        conv, x = self.conv, self.x
        layouts, key = _weight_cache.setdefault(conv, {}), (name, block, pixels)
        if key not in layouts:
            layouts[key] = lay_out()
        self.constants.append(layouts[key])

        corner, image, channel, row, column = Buffer.of(include_halo(x, conv.padding))
        windows = Buffer(corner, image, channel, row * conv.stride[0], column * conv.stride[1])
        scale, bias = (
            pad_filters(np.tile(each, pixels), block)
            for each in (conv.scale, _fold_zero_point(conv))
        )
        table = 0
        if conv.head_activation is not None:
            rows = pad_filters(np.tile(conv.head_activation, pixels), block)
            table = self.keep(rows.reshape(3, -1, WIDTH).swapaxes(0, 1))
        return Job(
            images=len(x),
            height=self.height,
            width=self.width // pixels,
            filters=conv.count * pixels,
            windows=widen(windows),
            residual=widen(Buffer.of(self.residual)),
            out=widen(Buffer.of(self.out)),
            bits=widen(Buffer.of(self.bits)),
            row_step=conv.dilation * row,
            slope=conv.slope,
            slope_after_add=conv.slope_after_add,
            weights=layouts[key].data_ptr(),
            scale=self.keep(scale),
            bias=self.keep(bias),
            table=table,
            residual_quantization=QuantizationParams.of(conv.residual_quantization),
            out_quantization=QuantizationParams.of(conv.output_quantization),
        )

    def keep(self, array: NDArray[Any]) -> int:
        """Return the address of a copy of `array` that lasts as long as `self.constants`."""
        self.constants.append(copy_aligned(array))
        return self.constants[-1].data_ptr()

    def list_taps(self, width: int, depth: int) -> Offsets:
        """Return each tap's offset from the corner of a window of this width and depth."""
        (*_, channel, row, column), dilation = Buffer.of(self.x), self.conv.dilation
        axes = (self.conv.size, dilation * row), (width, dilation * column), (depth, channel)
        return list_elements(axes)

    def add_prefetches(
        self, job: Job, inputs: Offsets, tile: tuple[int, int, int], ahead: tuple[int, int] = (0, 0)
    ) -> Job:
        """List the cache lines of the tile that lies `ahead` rows and columns from the current one.

        `inputs` holds the offsets that a tile reads, and `tile` its rows, columns and filters.
        """

        def list_lines(tensor: Tensor | None, buffer: Buffer, offsets: Offsets | None) -> Lines:
            if tensor is None or tensor.is_meta:  # A chain's own buffers are in cache already.
                return Lines()
            if offsets is None:
                rows, columns, filters = tile
                words = divide_up(filters * tensor.itemsize, 4)
                offsets = list_elements([(rows, buffer.row), (columns, buffer.column), (words, 1)])
            offsets = offsets + ahead[0] * buffer.row + ahead[1] * buffer.column
            lines = np.unique(offsets // CACHE_LINE)
            return Lines(self.keep(4 * CACHE_LINE * lines), len(lines), tensor.itemsize)

        return job._replace(
            window_lines=list_lines(self.x, job.windows, inputs),
            residual_lines=list_lines(self.residual, job.residual, None),
            out_lines=list_lines(self.out, job.out, None),
        )


def _fold_zero_point(conv: ConvSpec) -> Floats:
    """Return the bias for a kernel that does not subtract the zero point from its input."""
    if conv.input_quantization is None:
        return conv.bias
    excess = conv.input_quantization.zero_point * conv.weight.sum((1, 2, 3), np.float64)
    return (conv.bias - conv.scale * excess).astype(np.float32)


def choose_byte_multiple(channels: int, halo: int) -> int:
    """Apply `choose_channel_multiple` to a pixel's 32-bit words, unless it has only one word."""
    return 4 if channels <= 4 else 4 * choose_channel_multiple(divide_up(channels, 4), halo)


def choose_channel_multiple(channels: int, halo: int) -> int:
    """Pad a buffer's pixels to whole cache lines, unless several pixels can share one."""
    # If pixels lie a multiple of 512 bytes apart, those of a window map to the same few cache sets
    # and evict each other. One cache line of padding after each pixel spreads them over all sets.
    if halo and channels > _ALIASING_CHANNELS and channels % _ALIASING_CHANNELS == 0:
        return channels + CACHE_LINE
    return CACHE_LINE if channels > CACHE_LINE else 4


def list_elements(axes: Iterable[tuple[int, int]]) -> Offsets:
    """Return the offset of every element of an array, given each axis's length and stride."""
    return reduce(np.add.outer, (step * np.arange(n, dtype=np.intp) for n, step in axes)).ravel()


def split_into_blocks(by_filter: NDArray[Any], block: int) -> Tensor:
    """Rearrange weights from [filter][tap] to [block of filters][tap][filter]."""
    by_tap = pad_filters(by_filter.T, block).reshape(by_filter.shape[1], -1, block)
    return copy_aligned(by_tap.swapaxes(0, 1))


def copy_aligned(array: NDArray[Any]) -> Tensor:
    """Copy `array` to memory that starts on a cache line, which NumPy does not guarantee."""
    values = torch.from_numpy(array)
    return allocate(array.size, values.dtype, values.device).view(array.shape).copy_(values)
