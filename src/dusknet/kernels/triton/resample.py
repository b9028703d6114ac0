"""Max pooling and upsampling.

Pooling saves the index of each maximum in one byte, where PyTorch uses eight. Its backward kernel
gathers instead of scattering, so it needs neither atomics nor a zeroed buffer.
"""

from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.rows import (
    choose_tile,
    empty_channels_last,
    load_tile,
    locate_tile,
    store_tile,
    to_matrix,
)

_TILE_ELEMENTS = 2048
_SIZES = ["rows", "height", "width", "out_height", "out_width"]


class Window(NamedTuple):
    """A pooling window along one axis."""

    size: int
    stride: int
    padding: int  # This counts both sides.


@triton.jit(do_not_specialize=_SIZES)
def _pool(
    x: tl.tensor,
    y: tl.tensor,
    indices: tl.tensor,
    x_pitch: int,
    rows: int,
    channels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SIZE_Y: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    PADDING_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PADDING_X: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    image = row // (out_height * out_width)
    top = row // out_width % out_height * STRIDE_Y - PADDING_Y // 2
    left = row % out_width * STRIDE_X - PADDING_X // 2
    best = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    index = tl.zeros((ROWS, COLUMNS), tl.int32)
    for down in range(SIZE_Y):
        for across in tl.static_range(SIZE_X):
            i, j = top + down, left + across
            valid = inside & ((i >= 0) & (i < height) & (j >= 0) & (j < width))[:, None]
            value = load_tile(x, x_pitch, (image * height + i) * width + j, column, valid)
            wins = valid & ((value > best) | (value != value))
            best = tl.where(wins, value, best)
            index = tl.where(wins, down * SIZE_X + across, index)
    store_tile(y, channels, row, column, inside, best)
    store_tile(indices, channels, row, column, inside, index.to(tl.uint8))


@triton.jit(do_not_specialize=_SIZES)
def _unpool(
    dy: tl.tensor,
    dx: tl.tensor,
    indices: tl.tensor,
    dy_pitch: int,
    rows: int,
    channels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SIZE_Y: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    PADDING_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PADDING_X: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    image = row // (height * width)
    padded_i = row // width % height + PADDING_Y // 2
    padded_j = row % width + PADDING_X // 2
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for up in range((SIZE_Y - 1) // STRIDE_Y + 1):
        for back in tl.static_range((SIZE_X - 1) // STRIDE_X + 1):
            i, j = padded_i // STRIDE_Y - up, padded_j // STRIDE_X - back
            down, across = padded_i - i * STRIDE_Y, padded_j - j * STRIDE_X
            exists = (i >= 0) & (i < out_height) & (j >= 0) & (j < out_width)
            covers = inside & (exists & (down < SIZE_Y) & (across < SIZE_X))[:, None]
            window = (image * out_height + i) * out_width + j
            at = window[:, None].to(tl.int64) * channels + column[None, :]
            won = tl.load(indices + at, covers, other=0) == (down * SIZE_X + across)[:, None]
            total += tl.where(won, load_tile(dy, dy_pitch, window, column, covers), 0.0)
    store_tile(dx, channels, row, column, inside, total)


@triton.jit(do_not_specialize=["rows", "width"])
def _upsample(
    small: tl.tensor,
    large: tl.tensor,
    pitch: int,
    rows: int,
    channels: int,
    width: int,
    FACTOR: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy each pixel of `small` to its square of `large`, or with `BACKWARD` sum the square."""
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    corner = (row // width * FACTOR * width + row % width) * FACTOR
    if BACKWARD:
        value = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        value = load_tile(small, pitch, row, column, inside)
    for down in range(FACTOR):
        for across in tl.static_range(FACTOR):
            pixel = corner + down * FACTOR * width + across
            if BACKWARD:
                value += load_tile(large, pitch, pixel, column, inside)
            else:
                store_tile(large, channels, pixel, column, inside, value)
    if BACKWARD:
        store_tile(small, channels, row, column, inside, value)


def max_pool_forward(x: Tensor, windows: tuple[Window, Window]) -> tuple[Tensor, Tensor]:
    """Return the output, and each maximum's index in its window."""
    x, pitch = to_matrix(x)
    sides = zip(x.shape[2:], windows, strict=True)
    out_size = [(side + each.padding - each.size) // each.stride + 1 for side, each in sides]
    y = empty_channels_last((*x.shape[:2], *out_size), x.dtype, x.device)
    indices = torch.empty_like(y, dtype=torch.uint8)
    grid, matrix, tile = _choose_tiling(y)
    sizes = *x.shape[2:], *out_size
    launch(_pool, grid, x, y, indices, pitch, *matrix, *sizes, *chain(*windows), *tile)
    return y, indices


def max_pool_backward(
    dy: Tensor, indices: Tensor, shape: tuple[int, ...], windows: tuple[Window, Window]
) -> Tensor:
    dy, pitch = to_matrix(dy)
    dx = empty_channels_last(shape, dy.dtype, dy.device)
    grid, matrix, tile = _choose_tiling(dx)
    sizes = *shape[2:], *dy.shape[2:]
    launch(_unpool, grid, dy, dx, indices, pitch, *matrix, *sizes, *chain(*windows), *tile)
    return dx


def upsample_forward(x: Tensor, factor: int) -> Tensor:
    (x, pitch), (images, channels, height, width) = to_matrix(x), x.shape
    y = empty_channels_last((images, channels, height * factor, width * factor), x.dtype, x.device)
    grid, matrix, tile = _choose_tiling(x)
    launch(_upsample, grid, x, y, pitch, *matrix, width, factor, False, *tile)
    return y


def upsample_backward(dy: Tensor, factor: int) -> Tensor:
    (dy, pitch), (images, channels, height, width) = to_matrix(dy), dy.shape
    shape = images, channels, height // factor, width // factor
    dx = empty_channels_last(shape, dy.dtype, dy.device)
    grid, matrix, tile = _choose_tiling(dx)
    launch(_upsample, grid, dx, dy, pitch, *matrix, shape[3], factor, True, *tile)
    return dx


def _choose_tiling(out: Tensor) -> tuple[tuple[int], tuple[int, int], tuple[int, int]]:
    channels = out.shape[1]
    rows = out.numel() // channels
    tile = choose_tile(channels, _TILE_ELEMENTS)
    return (triton.cdiv(rows, tile[0]) * triton.cdiv(channels, tile[1]),), (rows, channels), tile
