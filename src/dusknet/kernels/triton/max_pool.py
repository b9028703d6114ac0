"""Max pooling that remembers each winner in one byte, where PyTorch takes eight.

Backward gathers instead of scattering, so it needs neither atomics nor a zeroed buffer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.rows import (
    empty_channels_last,
    load_tile,
    own_tile,
    store_tile,
    strided_rows,
    tile_shape,
)

LARGEST_WINDOW = 16  # its 256 places fill a byte
_TILE_ELEMENTS = 2048
_SIZES = ["rows", "height", "width", "out_height", "out_width"]


@triton.jit(do_not_specialize=_SIZES)
def _pool(
    x: tl.tensor,
    y: tl.tensor,
    winners: tl.tensor,
    x_step: int,
    rows: int,
    channels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BEFORE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    image = row // (out_height * out_width)
    top = row // out_width % out_height * STRIDE - BEFORE
    left = row % out_width * STRIDE - BEFORE
    best = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    winner = tl.zeros((ROWS, COLUMNS), tl.int32)
    for down in range(SIZE):
        for across in tl.static_range(SIZE):
            i, j = top + down, left + across
            real = inside & ((i >= 0) & (i < height) & (j >= 0) & (j < width))[:, None]
            value = load_tile(x, x_step, (image * height + i) * width + j, column, real)
            wins = real & ((value > best) | (value != value))
            best = tl.where(wins, value, best)
            winner = tl.where(wins, down * SIZE + across, winner)
    store_tile(y, channels, row, column, inside, best)
    store_tile(winners, channels, row, column, inside, winner.to(tl.uint8))


@triton.jit(do_not_specialize=_SIZES)
def _unpool(
    dy: tl.tensor,
    dx: tl.tensor,
    winners: tl.tensor,
    dy_step: int,
    rows: int,
    channels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BEFORE: tl.constexpr,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    image = row // (height * width)
    padded_i = row // width % height + BEFORE
    padded_j = row % width + BEFORE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for up in range(REACH):
        for back in tl.static_range(REACH):
            i, j = padded_i // STRIDE - up, padded_j // STRIDE - back
            down, across = padded_i - i * STRIDE, padded_j - j * STRIDE
            exists = (i >= 0) & (i < out_height) & (j >= 0) & (j < out_width)
            covers = inside & (exists & (down < SIZE) & (across < SIZE))[:, None]
            window = (image * out_height + i) * out_width + j
            at = window[:, None].to(tl.int64) * channels + column[None, :]
            won = tl.load(winners + at, covers, other=0) == (down * SIZE + across)[:, None]
            total += tl.where(won, load_tile(dy, dy_step, window, column, covers), 0.0)
    store_tile(dx, channels, row, column, inside, total)


def max_pool_forward(x: Tensor, size: int, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    """The pooled tensor, and each winner's place in its window. `padding` is the total."""
    x, step = strided_rows(x)
    out_size = [(side + padding - size) // stride + 1 for side in x.shape[2:]]
    y = empty_channels_last((*x.shape[:2], *out_size), x.dtype, x.device)
    winners = torch.empty_like(y, dtype=torch.uint8)
    grid, matrix, tile = _cover(y)
    launch(
        _pool, grid,
        x, y, winners, step, *matrix, *x.shape[2:], *out_size, size, stride, padding // 2, *tile,
    )  # fmt: skip
    return y, winners


def max_pool_backward(
    dy: Tensor, winners: Tensor, shape: tuple[int, ...], size: int, stride: int, padding: int
) -> Tensor:
    dy, step = strided_rows(dy)
    dx = empty_channels_last(shape, dy.dtype, dy.device)
    grid, matrix, tile = _cover(dx)
    window = size, stride, padding // 2, triton.cdiv(size, stride)
    launch(_unpool, grid, dy, dx, winners, step, *matrix, *shape[2:], *dy.shape[2:], *window, *tile)
    return dx


def _cover(out: Tensor) -> tuple[tuple[int], tuple[int, int], tuple[int, int]]:
    channels = out.shape[1]
    rows = out.numel() // channels
    tile = tile_shape(channels, _TILE_ELEMENTS)
    return (triton.cdiv(rows, tile[0]) * triton.cdiv(channels, tile[1]),), (rows, channels), tile
