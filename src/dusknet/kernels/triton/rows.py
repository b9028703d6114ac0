"""Kernels see an (N, C, H, W) tensor as a matrix: one row a pixel, one column a channel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDEST_TILE = 64  # 128 bytes of half precision, a whole cache line

Band = tuple[Tensor, int, int, int]
"""A matrix that stands for some columns of a wider one: itself, its step, and their range."""


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def strided_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` and the distance between its rows. A slice of a concatenation is read where it lies."""
    _, channels, height, width = x.shape
    step = x.stride(3)
    if step >= channels and x.stride() == (height * width * step, 1, width * step, step):
        return x, step
    return channels_last(x), channels


def as_bands(parts: Sequence[tuple[int, Tensor]]) -> tuple[Band, ...]:
    """From each one's first column and itself."""
    return tuple((*strided_rows(x), first, first + x.shape[1]) for first, x in parts)


def tile_shape(channels: int, elements: int) -> tuple[int, int]:
    """The rows and columns of a tile with so many elements."""
    columns = min(triton.next_power_of_2(channels), _WIDEST_TILE)
    return elements // columns, columns


@triton.jit
def own_tile(
    rows: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, columns and mask, where a flat grid covers the matrix in order."""
    across = tl.cdiv(channels, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return row, column, (row < rows)[:, None] & (column < channels)[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor, step: int, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    at = row[:, None].to(tl.int64) * step + column[None, :]
    return tl.load(matrix + at, inside, other=0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    step: int,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
) -> None:
    tl.store(matrix + row[:, None].to(tl.int64) * step + column[None, :], value, inside)


@triton.jit
def load_bands(bands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Their sum."""
    total = load_tile(*_within(bands[0], row, column, inside))
    for i in tl.static_range(1, len(bands)):
        total += load_tile(*_within(bands[i], row, column, inside))
    return total


@triton.jit
def store_bands(
    bands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, value: tl.tensor
) -> None:
    for i in tl.static_range(len(bands)):
        store_tile(*_within(bands[i], row, column, inside), value)


@triton.jit
def _within(band: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tuple:
    own = (column >= band[2]) & (column < band[3])
    return band[0], band[1], row, column - band[2], inside & own[None, :]
