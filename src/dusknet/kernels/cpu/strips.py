"""The division of a convolution's output into strips of consecutive pixels.

A kernel runs a whole strip against one group of 32 filters, whose weights thus stay in L1 cache.
"""

from typing import NamedTuple

import numpy as np

from dusknet.kernels.cpu.epilogue import Job
from dusknet.kernels.cpu.jobs import helper, inlined, locate
from dusknet.kernels.cpu.vectors import HAS_AVX512, Pointer, pointer

TILE = 6 if HAS_AVX512 else 2
"""The pixels in a tile of 32 filters. The sums take 12 AVX-512 registers or 8 AVX2 registers."""
WIDE_TILE = 12 if HAS_AVX512 else 6
"""The pixels in a tile of 16 filters. The sums take 12 registers."""
_MAX_PIXELS = 96


class Strip(NamedTuple):
    """For each pixel of a strip, its window's address and its offset in each other buffer."""

    windows: Pointer
    residual: Pointer
    out: Pointer
    bits: Pointer
    indices: Pointer  # The index of each pixel within its image.


@helper
def view_strip(scratch: int) -> Strip:
    size = 8 * _MAX_PIXELS
    return Strip(
        pointer(scratch, np.intp),
        pointer(scratch + size, np.intp),
        pointer(scratch + 2 * size, np.intp),
        pointer(scratch + 3 * size, np.intp),
        pointer(scratch + 4 * size, np.intp),
    )


@inlined
def count_strips(job: Job) -> int:
    return -(-job.images * job.height * job.width // _MAX_PIXELS)


@helper
def fill_strip(job: Job, strip: Strip, number: int) -> int:
    """Fill in strip `number` and return its length. Strips divide the tiles about evenly."""
    pixels = job.images * job.height * job.width
    tiles, strips = -(-pixels // TILE), count_strips(job)
    first = tiles * number // strips * TILE
    count = min(tiles * (number + 1) // strips * TILE, pixels) - first
    done = 0
    while done < count:
        line, column = divmod(first + done, job.width)
        image, row = divmod(line, job.height)
        run = min(count - done, job.width - column)
        corner = job.windows.address + 4 * locate(job.windows, image, row, column)
        residual = locate(job.residual, image, row, column)
        _fill_range(strip.windows, done, run, corner, 4 * job.windows.column)
        _fill_range(strip.residual, done, run, residual, job.residual.column)
        _fill_range(strip.out, done, run, locate(job.out, image, row, column), job.out.column)
        _fill_range(strip.bits, done, run, locate(job.bits, image, row, column), job.bits.column)
        _fill_range(strip.indices, done, run, row * job.width + column, 1)
        done += run
    # The last tile may be incomplete, so give its unused pixels a window that is safe to read.
    _fill_range(strip.windows, count, -count % WIDE_TILE, strip.windows[0], 0)
    return count


@helper
def _fill_range(values: Pointer, at: int, count: int, start: int, step: int) -> None:
    for i in range(count):
        values[at + i] = start + i * step
