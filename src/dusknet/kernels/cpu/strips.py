"""Cutting a convolution's pixels into strips, which meet one group of filters at a time."""

from typing import Any, NamedTuple

import numpy as np

from dusknet.kernels.cpu.epilogue import Job
from dusknet.kernels.cpu.jobs import helper, inlined, place
from dusknet.kernels.cpu.vectors import HAS_AVX512, pointer

Pointer = Any

TILE = 6 if HAS_AVX512 else 2
"""Pixels. Their sums take 12 of AVX-512's 32 registers, or 8 of AVX2's 16."""
WIDE_TILE = 12 if HAS_AVX512 else 6
"""Pixels by half as many filters, which take 12 registers."""
_MOST = 96
"""The most pixels that pass one group of filters, which stays in L1, before the next group."""


class Strip(NamedTuple):
    """Where each of its pixels lies in each map."""

    windows: Pointer
    residual: Pointer
    floats: Pointer
    signs: Pointer
    numbers: Pointer
    """Within its image."""


@helper
def strip_at(scratch: int) -> Strip:
    size = 8 * _MOST
    return Strip(
        pointer(scratch, np.intp),
        pointer(scratch + size, np.intp),
        pointer(scratch + 2 * size, np.intp),
        pointer(scratch + 3 * size, np.intp),
        pointer(scratch + 4 * size, np.intp),
    )


@inlined
def strip_count(job: Job) -> int:
    return -(-job.images * job.height * job.width // _MOST)


@helper
def locate(job: Job, strip: Strip, number: int) -> int:
    """Fill in that strip, and return its length. All are about as long, and are whole tiles."""
    pixels = job.images * job.height * job.width
    tiles, strips = -(-pixels // TILE), strip_count(job)
    first = tiles * number // strips * TILE
    count = min(tiles * (number + 1) // strips * TILE, pixels) - first
    done = 0
    while done < count:
        line, column = divmod(first + done, job.width)
        image, row = divmod(line, job.height)
        run, start = min(count - done, job.width - column), row * job.width + column
        corner = job.windows.origin + 4 * place(job.windows, image, row, column)
        _count_up(strip.windows, done, run, corner, 4 * job.windows.column)
        _count_up(
            strip.residual, done, run, place(job.residual, image, row, column), job.residual.column
        )
        _count_up(strip.floats, done, run, place(job.floats, image, row, column), job.floats.column)
        _count_up(strip.signs, done, run, place(job.signs, image, row, column), job.signs.column)
        _count_up(strip.numbers, done, run, start, 1)
        done += run
    _count_up(
        strip.windows, count, -count % WIDE_TILE, strip.windows[0], 0
    )  # a last tile's spare pixels
    return count


@helper
def _count_up(values: Pointer, at: int, count: int, start: int, step: int) -> None:
    for i in range(count):
        values[at + i] = start + i * step
