"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

A block of tiles is transformed into scratch memory. For each group of 32 filters, each of a tile's
36 points is then one small matrix product, and the results are transformed back and finished.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import allocate
from dusknet.kernels.cpu.epilogue import JOB, Job, every, finish
from dusknet.kernels.cpu.jobs import helper, inlined, kernel, place, share_of
from dusknet.kernels.cpu.strips import Pointer
from dusknet.kernels.cpu.vectors import (
    HAS_AVX512,
    LANES,
    load,
    on_stack,
    pointer,
    prefetch,
    splat,
    store,
)
from dusknet.kernels.specs import pad_filters

MOST_CHANNELS = 1024  # what the scratch memory holds
_SIDE, _SPAN, _POINTS = 4, 6, 36
_BLOCK = 32
_AHEAD = 2048  # floats of the weights, which mostly come from main memory
_SKEW = 16  # floats, which keep what lies at like places from sharing cache sets
_SLAB = _BLOCK * LANES + _SKEW
"""In scratch memory: one point of each tile, for 32 channels or filters."""
_ROWS = 8 if HAS_AVX512 else 2
_FEW_ROWS = _ROWS // 2
# From three taps to the points 0, 1, -1, 2, -2 and infinity.
_FROM_TAPS = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)


def transformed(weight: NDArray[Any]) -> Tensor:
    """(filters, 3, 3, channels) as [group][point][channel][filter]."""
    channels = weight.shape[-1]
    by_group = torch.from_numpy(pad_filters(weight.transpose(1, 2, 3, 0), LANES)).view(
        9, channels, -1, LANES
    )
    both_axes = torch.from_numpy(np.kron(_FROM_TAPS, _FROM_TAPS)).float()
    points = allocate(4 * by_group.numel(), torch.float32, by_group.device)
    for group, out in zip(
        by_group.unbind(2), points.view(-1, _POINTS, channels * LANES), strict=True
    ):
        torch.mm(both_axes, group.flatten(1), out=out)
    return points


def block_count(job: Job) -> int:
    return -(-job.images * -(-job.height // _SIDE) * -(-job.width // _SIDE) // _BLOCK)


@kernel
def convolve(address: Any, share: int, shares: int, scratch: int) -> None:
    """`job.taps` is the number of channels."""
    job: Job = carray(address, 1, JOB)[0]
    tiles = job.images * _tiles_along(job.height) * _tiles_along(job.width)
    units, blocks, groups = -(-tiles // _FEW_ROWS), -(-tiles // _BLOCK), -(-job.filters // LANES)
    plane = -(-job.taps // LANES) * _SLAB + _SKEW
    sums, inputs = pointer(scratch, np.float32), scratch + 4 * _POINTS * _SLAB
    prepared = -1
    for item in share_of(blocks * groups, share, shares):
        block, group = divmod(item, groups)
        first = units * block // blocks * _FEW_ROWS
        count = min(units * (block + 1) // blocks * _FEW_ROWS, tiles) - first
        if block != prepared:
            prepared = block
            for tile in range(-(-count // _FEW_ROWS) * _FEW_ROWS):
                target = pointer(inputs + 4 * tile * LANES, np.float32)
                _spread(job, first + min(tile, count - 1), target, plane)
        for point in range(_POINTS):
            weights = job.weights + 4 * LANES * job.taps * (group * _POINTS + point)
            spread = inputs + 4 * point * plane
            _multiply(spread, count, weights, job.taps, scratch + 4 * point * _SLAB)
        for tile in range(count):
            _gather(job, first + tile, group, sums, tile * LANES)


@inlined
def _tiles_along(side: int) -> int:
    return -(-side // _SIDE)


@helper
def _corner(job: Job, tile: int) -> tuple[int, int, int]:
    line, column = divmod(tile, _tiles_along(job.width))
    image, row = divmod(line, _tiles_along(job.height))
    return image, _SIDE * row, _SIDE * column


@helper
def _spread(job: Job, tile: int, target: Pointer, plane: int) -> None:
    """A tile that hangs over the edge reads the margin's zeros again."""
    image, top, left = _corner(job, tile)
    source, line = pointer(job.windows.origin, np.float32), on_stack(_SPAN, every(0))
    halfway = on_stack(_POINTS, every(0))
    for channel in range(0, job.taps, LANES):
        for i in range(_SPAN):
            row = min(top + i, job.height + 1)
            for j in range(_SPAN):
                line[j] = load(
                    source, place(job.windows, image, row, min(left + j, job.width + 1)) + channel
                )
            _to_points(line)
            for j in range(_SPAN):
                halfway[_SPAN * j + i] = line[j]
        for j in range(_SPAN):
            for i in range(_SPAN):
                line[i] = halfway[_SPAN * j + i]
            _to_points(line)
            for i in range(_SPAN):
                store(target, (_SPAN * i + j) * plane + channel // LANES * _SLAB, line[i])


@inlined
def _to_points(d: Pointer) -> None:
    two, four, five = every(2), every(4), every(5)
    even, odd, far_even, far_odd = d[4] - four * d[2], d[3] - four * d[1], d[4] - d[2], d[3] - d[1]
    d[0], d[5] = four * d[0] - five * d[2] + d[4], four * d[1] - five * d[3] + d[5]
    d[1], d[2], d[3], d[4] = (
        even + odd,
        even - odd,
        far_even + two * far_odd,
        far_even - two * far_odd,
    )


@helper
def _multiply(inputs: int, count: int, weights: int, channels: int, sums: int) -> None:
    for start in range(0, count, _ROWS):
        at = 4 * LANES * start
        if count - start > _FEW_ROWS:
            _multiply_rows(_ROWS, inputs + at, weights, channels, sums + at)
        else:
            _multiply_rows(_FEW_ROWS, inputs + at, weights, channels, sums + at)


@inlined
def _multiply_rows(count: int, inputs: int, address: int, channels: int, target: int) -> None:
    sums = on_stack(_ROWS, every(0))
    for row in range(count):
        sums[row] = every(0)
    for first in range(0, channels, LANES):
        rows = pointer(inputs + 4 * (first // LANES) * _SLAB, np.float32)
        weights = pointer(address + 4 * LANES * first, np.float32)
        for channel in range(min(LANES, channels - first)):
            weight = load(weights, LANES * channel)
            prefetch(weights, LANES * channel + _AHEAD)
            prefetch(weights, LANES * channel + _AHEAD + LANES // 2)
            for row in range(count):
                sums[row] = sums[row] + splat(rows[row * LANES + channel]) * weight
    for row in range(count):
        store(pointer(target, np.float32), LANES * row, sums[row])


@helper
def _gather(job: Job, tile: int, group: int, sums: Pointer, start: int) -> None:
    image, top, left = _corner(job, tile)
    line, halfway = on_stack(_SPAN, every(0)), on_stack(_POINTS, every(0))
    for j in range(_SPAN):
        for i in range(_SPAN):
            line[i] = load(sums, start + (_SPAN * i + j) * _SLAB)
        _from_points(line)
        for i in range(_SIDE):
            halfway[_SPAN * i + j] = line[i]
    for row in range(top, min(top + _SIDE, job.height)):
        at = _SPAN * (row - top)
        for j in range(_SPAN):
            line[j] = halfway[at + j]
        _from_points(line)
        for j in range(_SIDE):
            halfway[at + j] = line[j]
        for column in range(left, min(left + _SIDE, job.width)):
            added, written = (
                place(job.residual, image, row, column),
                place(job.floats, image, row, column),
            )
            finish(job, added, written, 0, group, halfway[at + column - left])


@inlined
def _from_points(m: Pointer) -> None:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    m[0], m[1] = m[0] + even + far_even, odd + every(2) * far_odd
    m[2], m[3] = even + every(4) * far_even, odd + every(8) * far_odd + m[5]
