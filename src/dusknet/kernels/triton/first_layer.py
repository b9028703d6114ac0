"""A network's first convolution, with its batch norm and activation.

The layer has few inputs and the network's largest output, so computing the convolution again costs
less than storing it. One pass over the image gathers batch norm's statistics, and a second writes
the result. The backward pass is a third, which reads only the image and the result's gradient.

The kernels read a copy of the image with a border of zeros and a fourth channel of ones, so that
each row of a window is aligned. The rows are widened to a power of two pixels, and laid side by
side to form the GEMM's K axis, which is split into chunks of 64. `SHAPE` holds the image's
channels, the window's size, its widened size, and the stride.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.buffers import round_up
from dusknet.kernels.triton.activations import activate
from dusknet.kernels.triton.batch_norm import (
    MAX_PARTIAL_SUMS,
    Moments,
    compute_output,
    load_affine,
    store_partials,
)
from dusknet.kernels.triton.hardware import Occupancy
from dusknet.kernels.triton.rows import load_slices, pad_side, store_slices, to_slices

MAX_OUTPUTS = 3  # More would not fit in shared memory. `fits_first_layer` has the other limits.
_CHANNELS = tl.constexpr(4)
_CHUNK = tl.constexpr(64)
_COLUMNS = tl.constexpr(16)  # A tile of output pixels is this wide.
_PADDED_PIXELS = 512
_SIZES = ["images", "height", "width", "out_height", "out_width"]


class _Tiling(NamedTuple):
    rows: int
    stages: int
    occupancy: Occupancy


# Each pass has a tiling for windows of one chunk, and another for larger windows.
_FORWARD = _Tiling(8, 3, Occupancy(4, 3)), _Tiling(4, 2, Occupancy(4, 2))
_BACKWARD = _Tiling(4, 3, Occupancy(4, 3)), _Tiling(2, 3, Occupancy(8, 1))
# Tensor cores truncate as they accumulate, and the backward pass subtracts large sums from each
# other. So it divides a small window's work among this many waves of programs, to shorten the sums.
_BACKWARD_WAVES = 3


@triton.jit(do_not_specialize=["pixels", "height", "width", "padded_height", "padded_width"])
def _pad_image(
    x: tl.tensor,
    padded: tl.tensor,
    pixels: int,
    height: int,
    width: int,
    padded_height: int,
    padded_width: int,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, _CHANNELS)[None, :]
    image = pixel // (padded_height * padded_width)
    i, j = pixel // padded_width % padded_height - PADDING, pixel % padded_width - PADDING
    inside = (pixel < pixels) & (i >= 0) & (i < height) & (j >= 0) & (j < width)
    at = x + ((image * height + i) * width + j).to(tl.int64) * CHANNELS + channel
    value = tl.load(at, inside & (channel < CHANNELS), other=0)
    value = tl.where(channel == _CHANNELS - 1, 1.0, value.to(tl.float32))
    tl.store(padded + pixel.to(tl.int64) * _CHANNELS + channel, value, pixel < pixels)


@triton.jit
def _load_weights(
    weight: tl.tensor, filters: int, SHAPE: tl.constexpr, FILTERS: tl.constexpr
) -> tl.tuple:
    """Return each chunk of K by the filters, with zeros where the window was widened."""
    CHANNELS: tl.constexpr = SHAPE[0]
    SIZE: tl.constexpr = SHAPE[1]
    WIDENED: tl.constexpr = SHAPE[2]
    filter = tl.arange(0, FILTERS)[None, :]
    chunks: tl.tuple = ()
    for start in tl.static_range(0, SIZE * WIDENED * _CHANNELS, _CHUNK):
        k = start + tl.arange(0, _CHUNK)[:, None]
        down, across = k // _CHANNELS // WIDENED, k // _CHANNELS % WIDENED
        channel = k % _CHANNELS
        exists = (filter < filters) & (down < SIZE) & (across < SIZE) & (channel < CHANNELS)
        at = weight + ((filter * SIZE + down) * SIZE + across) * CHANNELS + channel
        chunks += (tl.load(at, exists, other=0),)
    return chunks


@triton.jit
def _count_tiles(sizes: tl.tuple, ROWS: tl.constexpr) -> int:
    images, _, _, out_height, out_width = sizes
    return images * tl.cdiv(out_height, ROWS) * tl.cdiv(out_width, _COLUMNS)


@triton.jit
def _convolve_tile(
    padded: tl.tensor,
    weights: tl.tuple,
    tile: int,
    sizes: tl.tuple,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Return a tile's convolution, its windows, its pixels' indices, and which pixels exist."""
    SIZE: tl.constexpr = SHAPE[1]
    ROW_VALUES: tl.constexpr = SHAPE[2] * _CHANNELS
    STRIDE: tl.constexpr = SHAPE[3]
    _, height, width, out_height, out_width = sizes
    down, across = tl.cdiv(out_height, ROWS), tl.cdiv(out_width, _COLUMNS)
    image, top, left = (
        tile // (down * across),
        tile // across % down * ROWS,
        tile % across * _COLUMNS,
    )
    row, column = (
        tl.arange(0, ROWS * _COLUMNS) // _COLUMNS,
        tl.arange(0, ROWS * _COLUMNS) % _COLUMNS,
    )
    exists = (row < out_height - top) & (column < out_width - left)
    corner = (image * height + top * STRIDE).to(tl.int64) * width + left * STRIDE
    starts = (row * width + column)[:, None] * (STRIDE * _CHANNELS)

    z = tl.zeros((ROWS * _COLUMNS, weights[0].shape[1]), tl.float32)
    windows: tl.tuple = ()
    for i in tl.static_range(len(weights)):
        k = i * _CHUNK + tl.arange(0, _CHUNK)[None, :]
        at = (
            padded
            + corner * _CHANNELS
            + (starts + k // ROW_VALUES * width * _CHANNELS + k % ROW_VALUES)
        )
        windows += (tl.load(at, exists[:, None] & (k < SIZE * ROW_VALUES), other=0),)
        z = tl.dot(windows[i], weights[i], z)
    pixel = (image * out_height + top) * out_width + left + (row * out_width + column)
    return z, windows, pixel, exists


@triton.jit(do_not_specialize=_SIZES)
def _sum_image_moments(
    padded: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    filters: int,
    images: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SHAPE: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sizes = images, height, width, out_height, out_width
    weights = _load_weights(weight, filters, SHAPE, FILTERS)
    first = tl.zeros((ROWS * _COLUMNS, FILTERS), tl.float32)
    second = tl.zeros((ROWS * _COLUMNS, FILTERS), tl.float32)
    for tile in range(tl.program_id(1), _count_tiles(sizes, ROWS), tl.num_programs(1)):
        z, _, _, _ = _convolve_tile(padded, weights, tile, sizes, SHAPE, ROWS)
        first += z
        second += z * z
    store_partials(partials, tl.sum(first, 0), tl.sum(second, 0), tl.arange(0, FILTERS), filters)


@triton.jit(do_not_specialize=_SIZES)
def _convolve_image(
    padded: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    outputs: tl.tuple,
    ACTIVATION: tl.constexpr,
    filters: int,
    images: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SHAPE: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sizes, filter = (images, height, width, out_height, out_width), tl.arange(0, FILTERS)
    weights = _load_weights(weight, filters, SHAPE, FILTERS)
    affine = load_affine(statistics, filter, filters)
    for tile in range(tl.program_id(1), _count_tiles(sizes, ROWS), tl.num_programs(1)):
        z, _, pixel, exists = _convolve_tile(padded, weights, tile, sizes, SHAPE, ROWS)
        y = compute_output(z, affine, ACTIVATION).to(padded.dtype.element_ty)
        store_slices(outputs, pixel, filter, exists[:, None], y)


@triton.jit(do_not_specialize=_SIZES)
def _correlate_image(
    padded: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    dys: tl.tuple,
    partials: tl.tensor,
    ACTIVATION: tl.constexpr,
    filters: int,
    images: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SHAPE: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sum the windows over the pixels, weighted by the norm's `dy`, by z - mean, and by 1."""
    sizes, filter = (images, height, width, out_height, out_width), tl.arange(0, FILTERS)
    weights = _load_weights(weight, filters, SHAPE, FILTERS)
    mean, gain, bias = load_affine(statistics, filter, filters)
    half: tl.constexpr = padded.dtype.element_ty
    ones = tl.full((ROWS * _COLUMNS, 16), 1, half)  # A product has at least 16 columns.
    with_dy, with_z = _make_sums(weights, FILTERS), _make_sums(weights, FILTERS)
    window_sums = _make_sums(weights, 16)
    tiles = _count_tiles(sizes, ROWS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        z, windows, pixel, exists = _convolve_tile(padded, weights, tile, sizes, SHAPE, ROWS)
        centred = z - mean
        slope = activate(centred * gain + bias, ACTIVATION)[1]
        dy = load_slices(dys, pixel, filter, exists[:, None]) * slope
        with_dy = _accumulate(windows, dy.to(half), with_dy)
        with_z = _accumulate(windows, centred.to(half), with_z)
        window_sums = _accumulate(windows, ones, window_sums)
    DEPTH: tl.constexpr = len(weights) * _CHUNK
    own = partials + tl.program_id(1) * (2 * filters + 1) * DEPTH
    for i in tl.static_range(len(weights)):
        k = i * _CHUNK + tl.arange(0, _CHUNK)
        at = own + filter[None, :] * DEPTH + k[:, None]
        tl.store(at, with_dy[i], (filter < filters)[None, :])
        tl.store(at + filters * DEPTH, with_z[i], (filter < filters)[None, :])
        tl.store(own + 2 * filters * DEPTH + k, tl.max(window_sums[i], 1))


@triton.jit
def _make_sums(chunks: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = ()
    for _ in tl.static_range(len(chunks)):
        sums += (tl.zeros((_CHUNK, COLUMNS), tl.float32),)
    return sums


@triton.jit
def _accumulate(windows: tl.tuple, factors: tl.tensor, sums: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for i in tl.static_range(len(windows)):
        added += (tl.dot(windows[i].T, factors, sums[i]),)
    return added


class FirstLayer(NamedTuple):
    padded: Tensor  # The kernels' copy of the image, whose shape is (N, H, W, 4).
    weight: Tensor
    stride: int

    @classmethod
    def prepare(cls, x: Tensor, weight: Tensor, stride: int, padding: int) -> Self:
        x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
        (images, channels, height, width), size = x.shape, weight.shape[2]
        # The right border also holds the pixels by which the windows are widened.
        sides = height + 2 * padding, width + 2 * padding + triton.next_power_of_2(size) - size
        padded = x.new_empty((images, *sides, _CHANNELS.value))
        pixels = padded.numel() // _CHANNELS.value
        launch(
            _pad_image, (triton.cdiv(pixels, _PADDED_PIXELS),),
            x, padded, pixels, height, width, *sides, channels, padding, _PADDED_PIXELS,
        )  # fmt: skip
        return cls(padded, weight, stride)

    def sum_moments(self) -> Moments:
        tiling = _FORWARD[self._is_large]
        parts = min(self._count_programs(tiling), MAX_PARTIAL_SUMS)
        partials = self.padded.new_empty((parts, 2, len(self.weight)), dtype=torch.float32)
        self._launch(_sum_image_moments, tiling, parts, partials)
        return Moments(partials, self._count_pixels())

    def normalize(
        self, statistics: Tensor, activation: str, outputs: Sequence[tuple[int, Tensor]]
    ) -> None:
        tiling = _FORWARD[self._is_large]
        arguments = statistics, to_slices(outputs), activation
        self._launch(_convolve_image, tiling, self._count_programs(tiling), *arguments)

    def compute_gradients(
        self, statistics: Tensor, activation: str, dys: Sequence[tuple[int, Tensor]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the weights, the scale and the bias.

        Batch norm's input gradient is linear in the three values that the kernel multiplies the
        windows by. So its coefficients, which depend on all the pixels, can be applied afterwards:

            dweight = gain * (with_dy - (dbias * window_sums + dscale / std * with_z) / pixels)
        """
        (filters, channels, size, _), tiling = self.weight.shape, _BACKWARD[self._is_large]
        waves = 1 if self._is_large else _BACKWARD_WAVES
        parts, depth = self._count_programs(tiling, waves), size * self._widened * _CHANNELS.value
        partials = statistics.new_empty((parts, 2 * filters + 1, round_up(depth, _CHUNK.value)))
        arguments = statistics, to_slices(dys), partials, activation
        self._launch(_correlate_image, tiling, parts, *arguments, STAGES=tiling.stages)
        sums = partials.sum(0)[:, :depth].view(-1, size, self._widened, _CHANNELS.value)
        sums = sums.permute(0, 3, 1, 2)
        dbias = sums[:filters, -1:, :1, :1]  # The last channel of every pixel is 1.
        with_dy, with_z, window_sums = sums[:, :channels, :, :size].split(filters)
        mean, gain, _, inverse_deviation = statistics[..., None, None, None]
        dscale = ((with_dy * self.weight).sum((1, 2, 3), True) - mean * dbias) * inverse_deviation
        through_statistics = dbias * window_sums + dscale * inverse_deviation * with_z
        dweight = gain * (with_dy - through_statistics / self._count_pixels())
        return dweight, dscale.flatten(), dbias.flatten()

    @property
    def _widened(self) -> int:
        return triton.next_power_of_2(self.weight.shape[2])

    @property
    def _is_large(self) -> bool:
        return self.weight.shape[2] * self._widened * _CHANNELS.value > _CHUNK.value

    @property
    def _out_size(self) -> tuple[int, int]:
        (_, height, width, _), size = self.padded.shape, self.weight.shape[2]
        return (height - size) // self.stride + 1, (width - self._widened) // self.stride + 1

    def _count_pixels(self) -> int:
        return len(self.padded) * math.prod(self._out_size)

    def _count_programs(self, tiling: _Tiling, waves: int = 1) -> int:
        tiles = triton.cdiv(self._count_pixels(), tiling.rows * _COLUMNS.value)
        return min(tiles, waves * tiling.occupancy.count_programs(self.padded.device))

    def _launch(
        self, kernel: Any, tiling: _Tiling, programs: int, *arguments: object, **options: int
    ) -> None:
        filters, channels, size, _ = self.weight.shape
        launch(
            kernel, (1, programs),
            self.padded, self.weight, *arguments, filters, *self.padded.shape[:3], *self._out_size,
            (channels, size, self._widened, self.stride), pad_side(filters), tiling.rows,
            num_stages=tiling.stages, **tiling.occupancy.options, **options,
        )  # fmt: skip
