"""Max pooling that saves the index of each maximum in one byte, where PyTorch uses eight.

The backward kernel gathers instead of scattering, so it needs neither atomics nor a zeroed buffer.
"""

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

LARGEST_WINDOW = 16  # The 256 indices of a 16x16 window just fit in a byte.
_TILE_ELEMENTS = 2048
_SIZES = ["rows", "height", "width", "out_height", "out_width"]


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
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    image = row // (out_height * out_width)
    top = row // out_width % out_height * STRIDE - PAD
    left = row % out_width * STRIDE - PAD
    best = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    index = tl.zeros((ROWS, COLUMNS), tl.int32)
    for down in range(SIZE):
        for across in tl.static_range(SIZE):
            i, j = top + down, left + across
            valid = inside & ((i >= 0) & (i < height) & (j >= 0) & (j < width))[:, None]
            value = load_tile(x, x_pitch, (image * height + i) * width + j, column, valid)
            wins = valid & ((value > best) | (value != value))
            best = tl.where(wins, value, best)
            index = tl.where(wins, down * SIZE + across, index)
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
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PAD: tl.constexpr,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    image = row // (height * width)
    padded_i = row // width % height + PAD
    padded_j = row % width + PAD
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for up in range(REACH):
        for back in tl.static_range(REACH):
            i, j = padded_i // STRIDE - up, padded_j // STRIDE - back
            down, across = padded_i - i * STRIDE, padded_j - j * STRIDE
            exists = (i >= 0) & (i < out_height) & (j >= 0) & (j < out_width)
            covers = inside & (exists & (down < SIZE) & (across < SIZE))[:, None]
            window = (image * out_height + i) * out_width + j
            at = window[:, None].to(tl.int64) * channels + column[None, :]
            won = tl.load(indices + at, covers, other=0) == (down * SIZE + across)[:, None]
            total += tl.where(won, load_tile(dy, dy_pitch, window, column, covers), 0.0)
    store_tile(dx, channels, row, column, inside, total)


def max_pool_forward(x: Tensor, size: int, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    """Return the output and each maximum's index in its window. `padding` counts both sides."""
    x, pitch = to_matrix(x)
    out_size = [(side + padding - size) // stride + 1 for side in x.shape[2:]]
    y = empty_channels_last((*x.shape[:2], *out_size), x.dtype, x.device)
    indices = torch.empty_like(y, dtype=torch.uint8)
    grid, matrix, tile = _choose_tiling(y)
    launch(
        _pool, grid,
        x, y, indices, pitch, *matrix, *x.shape[2:], *out_size, size, stride, padding // 2, *tile,
    )  # fmt: skip
    return y, indices


def max_pool_backward(
    dy: Tensor, indices: Tensor, shape: tuple[int, ...], size: int, stride: int, padding: int
) -> Tensor:
    dy, pitch = to_matrix(dy)
    dx = empty_channels_last(shape, dy.dtype, dy.device)
    grid, matrix, tile = _choose_tiling(dx)
    window = size, stride, padding // 2, triton.cdiv(size, stride)
    sizes = *shape[2:], *dy.shape[2:]
    launch(_unpool, grid, dy, dx, indices, pitch, *matrix, *sizes, *window, *tile)
    return dx


def _choose_tiling(out: Tensor) -> tuple[tuple[int], tuple[int, int], tuple[int, int]]:
    channels = out.shape[1]
    rows = out.numel() // channels
    tile = choose_tile(channels, _TILE_ELEMENTS)
    return (triton.cdiv(rows, tile[0]) * triton.cdiv(channels, tile[1]),), (rows, channels), tile
