"""Direct convolution, a tile of some pixels by 32 filters at a time.

Each value of a pixel's window is broadcast against that tap of the 32 filters, so a tile's sums
stay in registers from its first tap to its epilogue, and a pixel's signs come out as one word.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from dusknet.kernels.cpu.jobs import Map, place
from dusknet.kernels.cpu.vectors import (
    COUNTS_BITS,
    HAS_AVX512,
    LANES,
    at_least,
    count_bits,
    load,
    maximum,
    on_stack,
    pointer,
    prefetch,
    splat,
    store,
    to_floats,
)

Pointer = Any

TILE = 6 if HAS_AVX512 else 2
"""Pixels. Their sums take 12 of AVX-512's 32 registers, or 8 of AVX2's 16."""
_STRIP = 96
"""The most pixels that pass one group of filters, which stays in L1, before the next group."""


class Job(NamedTuple):
    images: int
    height: int
    width: int
    filters: int
    windows: Map
    """The top left corner of each output pixel's window."""
    residual: Map
    """May be `floats` itself."""
    floats: Map
    signs: Map
    taps: int
    """The words or floats in a window."""
    binary: bool
    slope: float
    # The rest are addresses.
    offsets: int
    """Of each tap, from the window's corner."""
    weights: int
    """[group][tap][filter]"""
    kinds: int
    table: int
    """[kind][filter]: the most misses if only signs are written, or else the bases."""
    gain: int
    bias: int


class _Strip(NamedTuple):
    """Where each pixel of a strip lies in each map."""

    windows: Pointer
    residual: Pointer
    floats: Pointer
    signs: Pointer
    table: Pointer


@njit(parallel=True, nogil=True, cache=True)
def convolve(jobs: Sequence[Job], threads: int) -> None:
    if threads == 1:
        _convolve_share(jobs[0], np.intp(0), threads)
    else:
        for thread in prange(threads):
            _convolve_share(jobs[0], np.intp(thread), threads)


@njit(error_model="numpy")
def _convolve_share(job: Job, share: int, shares: int) -> None:
    pixels, groups = job.images * job.height * job.width, -(-job.filters // LANES)
    tiles, strips = -(-pixels // TILE), -(-pixels // _STRIP)
    index = np.intp(0)
    strip = _Strip(
        on_stack(_STRIP, index),
        on_stack(_STRIP, index),
        on_stack(_STRIP, index),
        on_stack(_STRIP, index),
        on_stack(_STRIP, index),
    )
    located, count = -1, 0
    for item in range(strips * groups * share // shares, strips * groups * (share + 1) // shares):
        number, group = divmod(item, groups)
        if number != located:
            first = tiles * number // strips * TILE
            count = min(tiles * (number + 1) // strips * TILE, pixels) - first
            _locate(job, strip, first, count)
            located = number
        if job.binary:
            _convolve_signs(job, strip, count, group)
        else:
            _convolve_floats(job, strip, count, group)


@njit(error_model="numpy")
def _locate(job: Job, strip: _Strip, first: int, count: int) -> None:
    kinds = pointer(job.kinds, np.int32)
    line, column = divmod(first, job.width)
    image, row = divmod(line, job.height)
    for pixel in range(count):
        strip.windows[pixel] = job.windows.origin + 4 * place(job.windows, image, row, column)
        strip.residual[pixel] = place(job.residual, image, row, column)
        strip.floats[pixel] = place(job.floats, image, row, column)
        strip.signs[pixel] = place(job.signs, image, row, column)
        strip.table[pixel] = kinds[row * job.width + column]
        column += 1
        if column == job.width:
            column, row = 0, row + 1
            if row == job.height:
                row, image = 0, image + 1
    for pixel in range(count, min(count + TILE, _STRIP)):  # a last tile's spare pixels
        strip.windows[pixel] = strip.windows[0]


@njit(error_model="numpy")
def _convolve_signs(job: Job, strip: _Strip, count: int, group: int) -> None:
    offsets, zeros = pointer(job.offsets, np.intp), splat(np.int32(0))
    weights = pointer(job.weights + 4 * LANES * job.taps * group, np.int32)
    table = pointer(job.table + 4 * LANES * group, np.int32)
    ones, twos, misses = on_stack(TILE, zeros), on_stack(TILE, zeros), on_stack(TILE, zeros)
    counts = on_stack(TILE, zeros)
    # Where counting bits takes several instructions, a carry-save adder halves the counts.
    pairs = 0 if COUNTS_BITS else job.taps // 2

    def differences(pixel: int, tap: int) -> Any:
        word = pointer(strip.windows[pixel], np.int32)[offsets[tap]]
        return splat(word) ^ load(weights, LANES * tap)

    for start in range(0, count, TILE):
        if job.residual.origin:
            for pixel in range(start, min(start + TILE, count)):
                at = strip.residual[pixel] + LANES * group
                prefetch(pointer(job.residual.origin, np.float32), at)
                prefetch(pointer(job.residual.origin, np.float32), at + LANES // 2)
        for pixel in range(TILE):
            ones[pixel] = twos[pixel] = zeros
        for pair in range(pairs):
            for pixel in range(TILE):
                first = differences(start + pixel, 2 * pair)
                second = differences(start + pixel, 2 * pair + 1)
                either = ones[pixel] ^ first
                twos[pixel] = twos[pixel] + count_bits(ones[pixel] & first | either & second)
                ones[pixel] = either ^ second
        for pixel in range(TILE):
            counts[pixel] = twos[pixel] + twos[pixel] + count_bits(ones[pixel])
        for tap in range(2 * pairs, job.taps):
            for pixel in range(TILE):
                counts[pixel] = counts[pixel] + count_bits(differences(start + pixel, tap))
        for pixel in range(TILE):  # `counts` would leave its registers if a variable indexed it
            misses[pixel] = counts[pixel]

        for pixel in range(start, min(start + TILE, count)):
            entries, missed = load(table, strip.table[pixel]), misses[pixel - start]
            if job.floats.origin or job.residual.origin:
                _finish(job, strip, pixel, group, to_floats(entries - missed - missed))
            else:
                _store_signs(job, strip, pixel, group, at_least(entries, missed))


@njit(error_model="numpy")
def _convolve_floats(job: Job, strip: _Strip, count: int, group: int) -> None:
    offsets, zeros = pointer(job.offsets, np.intp), splat(np.float32(0))
    weights = pointer(job.weights + 4 * LANES * job.taps * group, np.float32)
    sums, totals = on_stack(TILE, zeros), on_stack(TILE, zeros)
    for start in range(0, count, TILE):
        for pixel in range(TILE):
            sums[pixel] = zeros
        for tap in range(job.taps):
            weight = load(weights, LANES * tap)
            for pixel in range(TILE):
                window = pointer(strip.windows[start + pixel], np.float32)
                sums[pixel] = sums[pixel] + splat(window[offsets[tap]]) * weight
        for pixel in range(TILE):
            totals[pixel] = sums[pixel]
        for pixel in range(start, min(start + TILE, count)):
            _finish(job, strip, pixel, group, totals[pixel - start])


@njit(inline="always")
def _finish(job: Job, strip: _Strip, pixel: int, group: int, sums: Any) -> None:
    first = LANES * group
    z = sums * load(pointer(job.gain, np.float32), first)
    z = z + load(pointer(job.bias, np.float32), first)
    y = maximum(z, z * splat(job.slope))
    if job.residual.origin:
        y = y + load(pointer(job.residual.origin, np.float32), strip.residual[pixel] + first)
    if job.floats.origin:
        store(pointer(job.floats.origin, np.float32), strip.floats[pixel] + first, y)
    if job.signs.origin:
        _store_signs(job, strip, pixel, group, at_least(y, splat(np.float32(0))))


@njit(inline="always")
def _store_signs(job: Job, strip: _Strip, pixel: int, group: int, word: int) -> None:
    real = min(job.filters - LANES * group, LANES)
    pointer(job.signs.origin, np.int32)[strip.signs[pixel] + group] = word & ((1 << real) - 1)
