"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 6x6 input tile is transformed into 36 values, called points. For each block of tiles and each
group of 32 filters, one small matrix product is then computed per point. A second transform turns
a tile's 36 results into a 4x4 output tile.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import allocate
from dusknet.kernels.cpu.epilogue import JOB, Job, apply_epilogue, full
from dusknet.kernels.cpu.jobs import get_chunk, helper, inlined, kernel, locate
from dusknet.kernels.cpu.vectors import (
    HAS_AVX512,
    LANES,
    Pointer,
    alloca,
    load,
    pointer,
    prefetch,
    splat,
    store,
)
from dusknet.kernels.specs import pad_filters

MAX_CHANNELS = 1024  # The most input channels that fit in the scratch memory.
_SIDE, _SPAN, _POINTS = 4, 6, 36  # A 4x4 output tile needs a 6x6 input tile, which has 36 points.
_BLOCK = 32  # The most tiles that are transformed together.
_AHEAD = 2048  # Weights are rarely in cache, so they are prefetched this many floats ahead.
_SKEW = 16  # This many floats of padding keep consecutive slabs out of the same cache sets.
# A slab of scratch memory holds one point of every tile in a block, for 32 channels or filters.
_SLAB = _BLOCK * LANES + _SKEW
_ROWS = 8 if HAS_AVX512 else 2  # The number of tiles whose sums are held in registers together.
_FEW_ROWS = _ROWS // 2
# Winograd's filter transform G, for the interpolation points 0, 1, -1, 2, -2 and infinity.
_FROM_TAPS = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)


def transform_weights(weight: NDArray[Any]) -> Tensor:
    """Transform weights of shape (filters, 3, 3, channels) to [group][point][channel][filter]."""
    channels = weight.shape[-1]
    padded = pad_filters(weight.transpose(1, 2, 3, 0), LANES)
    by_group = torch.from_numpy(padded).view(9, channels, -1, LANES)
    both_axes = torch.from_numpy(np.kron(_FROM_TAPS, _FROM_TAPS)).float()
    points = allocate(4 * by_group.numel(), torch.float32, by_group.device)
    outputs = points.view(-1, _POINTS, channels * LANES)
    for group, out in zip(by_group.unbind(2), outputs, strict=True):
        torch.mm(both_axes, group.flatten(1), out=out)
    return points


def count_blocks(job: Job) -> int:
    return -(-job.images * -(-job.height // _SIDE) * -(-job.width // _SIDE) // _BLOCK)


@kernel
def convolve(address: Any, chunk: int, chunks: int, scratch: int) -> None:
    """Run one chunk of the convolution. For this kernel, `job.taps` is the number of channels."""
    job: Job = carray(address, 1, JOB)[0]
    tiles = job.images * _count_tiles(job.height) * _count_tiles(job.width)
    units, blocks = -(-tiles // _FEW_ROWS), -(-tiles // _BLOCK)
    groups = -(-job.filters // LANES)
    plane = -(-job.taps // LANES) * _SLAB + _SKEW
    sums, inputs = pointer(scratch, np.float32), scratch + 4 * _POINTS * _SLAB
    prepared = -1
    for item in get_chunk(blocks * groups, chunk, chunks):
        block, group = divmod(item, groups)
        first = units * block // blocks * _FEW_ROWS
        count = min(units * (block + 1) // blocks * _FEW_ROWS, tiles) - first
        if block != prepared:
            prepared = block
            for tile in range(-(-count // _FEW_ROWS) * _FEW_ROWS):
                target = pointer(inputs + 4 * tile * LANES, np.float32)
                _transform_input(job, first + min(tile, count - 1), target, plane)
        for point in range(_POINTS):
            weights = job.weights + 4 * LANES * job.taps * (group * _POINTS + point)
            point_inputs = inputs + 4 * point * plane
            _multiply(point_inputs, count, weights, job.taps, scratch + 4 * point * _SLAB)
        for tile in range(count):
            _transform_output(job, first + tile, group, sums, tile * LANES)


@inlined
def _count_tiles(side: int) -> int:
    return -(-side // _SIDE)


@helper
def _locate_tile(job: Job, tile: int) -> tuple[int, int, int]:
    line, column = divmod(tile, _count_tiles(job.width))
    image, row = divmod(line, _count_tiles(job.height))
    return image, _SIDE * row, _SIDE * column


@helper
def _transform_input(job: Job, tile: int, target: Pointer, plane: int) -> None:
    """Transform one input tile. Positions beyond the image are clamped to its border of zeros."""
    image, top, left = _locate_tile(job, tile)
    source, line = pointer(job.windows.address, np.float32), alloca(_SPAN, full(0))
    halfway = alloca(_POINTS, full(0))
    for channel in range(0, job.taps, LANES):
        for i in range(_SPAN):
            row = min(top + i, job.height + 1)
            for j in range(_SPAN):
                column = min(left + j, job.width + 1)
                line[j] = load(source, locate(job.windows, image, row, column) + channel)
            _transform_input_line(line)
            for j in range(_SPAN):
                halfway[_SPAN * j + i] = line[j]
        for j in range(_SPAN):
            for i in range(_SPAN):
                line[i] = halfway[_SPAN * j + i]
            _transform_input_line(line)
            for i in range(_SPAN):
                store(target, (_SPAN * i + j) * plane + channel // LANES * _SLAB, line[i])


@inlined
def _transform_input_line(d: Pointer) -> None:
    two, four, five = full(2), full(4), full(5)
    even, odd = d[4] - four * d[2], d[3] - four * d[1]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    d[0], d[5] = four * d[0] - five * d[2] + d[4], four * d[1] - five * d[3] + d[5]
    d[1], d[2] = even + odd, even - odd
    d[3], d[4] = far_even + two * far_odd, far_even - two * far_odd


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
    sums = alloca(_ROWS, full(0))
    for row in range(count):
        sums[row] = full(0)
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
def _transform_output(job: Job, tile: int, group: int, sums: Pointer, start: int) -> None:
    image, top, left = _locate_tile(job, tile)
    line, halfway = alloca(_SPAN, full(0)), alloca(_POINTS, full(0))
    for j in range(_SPAN):
        for i in range(_SPAN):
            line[i] = load(sums, start + (_SPAN * i + j) * _SLAB)
        _transform_output_line(line)
        for i in range(_SIDE):
            halfway[_SPAN * i + j] = line[i]
    for row in range(top, min(top + _SIDE, job.height)):
        at = _SPAN * (row - top)
        for j in range(_SPAN):
            line[j] = halfway[at + j]
        _transform_output_line(line)
        for j in range(_SIDE):
            halfway[at + j] = line[j]
        for column in range(left, min(left + _SIDE, job.width)):
            residual = locate(job.residual, image, row, column)
            out = locate(job.out, image, row, column)
            apply_epilogue(job, residual, out, 0, group, halfway[at + column - left])


@inlined
def _transform_output_line(m: Pointer) -> None:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    m[0], m[1] = m[0] + even + far_even, odd + full(2) * far_odd
    m[2], m[3] = even + full(4) * far_even, odd + full(8) * far_odd + m[5]
