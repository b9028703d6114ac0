"""Tiled access to a channels-last tensor as a matrix of pixels (rows) by channels (columns)."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDEST_TILE = 64  # 64 fp16 values fill a cache line of 128 bytes.
_SHORTEST_DOT_SIDE = 16

Slice = tuple[Tensor, int, int, int]
"""A tensor that holds a range of channels: (tensor, stride between pixels, first channel, end)."""


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def to_matrix(x: Tensor) -> tuple[Tensor, int]:
    """Return `x` in channels-last layout, copied only if needed, and its stride between pixels."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    if pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch):
        return x, pitch
    return x.contiguous(memory_format=torch.channels_last), channels


def to_slices(parts: Sequence[tuple[int, Tensor]]) -> tuple[Slice, ...]:
    return tuple((*to_matrix(x), first, first + x.shape[1]) for first, x in parts)


def choose_tile(channels: int, elements: int) -> tuple[int, int]:
    """Return the height (pixels) and width (channels) of a tile that holds `elements` values."""
    columns = min(triton.next_power_of_2(channels), _WIDEST_TILE)
    return elements // columns, columns


def pad_side(count: int) -> int:
    """Return the shortest side of a `tl.dot` operand that holds `count` values."""
    return max(triton.next_power_of_2(count), _SHORTEST_DOT_SIDE)


@triton.jit
def locate_tile(
    rows: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the row indices, column indices and in-bounds mask of this program's tile."""
    across = tl.cdiv(channels, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return row, column, (row < rows)[:, None] & (column < channels)[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor, pitch: int, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    at = row[:, None].to(tl.int64) * pitch + column[None, :]
    return tl.load(matrix + at, inside, other=0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    pitch: int,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
) -> None:
    tl.store(matrix + row[:, None].to(tl.int64) * pitch + column[None, :], value, inside)


@triton.jit
def load_slices(
    slices: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Load one tile from each of the slices, and return the sum of the tiles."""
    total = load_tile(*_restrict(slices[0], row, column, inside))
    for i in tl.static_range(1, len(slices)):
        total += load_tile(*_restrict(slices[i], row, column, inside))
    return total


@triton.jit
def store_slices(
    slices: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, value: tl.tensor
) -> None:
    for i in tl.static_range(len(slices)):
        store_tile(*_restrict(slices[i], row, column, inside), value)


@triton.jit
def _restrict(part: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tuple:
    own = (column >= part[2]) & (column < part[3])
    return part[0], part[1], row, column - part[2], inside & own[None, :]
