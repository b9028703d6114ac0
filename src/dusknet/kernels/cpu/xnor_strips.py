"""The division of an XNOR convolution's output into strips of consecutive pixels.

A kernel applies 32 filters to a whole strip before moving on, so their weights stay in L1 cache.
"""

from typing import NamedTuple

import numpy as np

from dusknet.kernels.cpu.conv_job import Job
from dusknet.kernels.cpu.jobs import helper, inlined, locate
from dusknet.kernels.cpu.vectors import HAS_AVX512, Pointer, pointer

TILE = 6 if HAS_AVX512 else 2
"""The number of pixels in a tile of 32 filters. Its sums fill 12 AVX-512 or 8 AVX2 registers."""
_MAX_PIXELS = 96


class Strip(NamedTuple):
    """A run of consecutive output pixels. Each field is an array with one entry per pixel."""

    windows: Pointer  # The address of each pixel's input window.
    residual: Pointer  # `residual`, `out` and `bits` hold each pixel's offset in those buffers.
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
    """Fill `strip` with the pixels of strip `number`, and return how many pixels it has."""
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
    _fill_range(strip.windows, count, -count % TILE, strip.windows[0], 0)
    return count


@helper
def _fill_range(values: Pointer, at: int, count: int, start: int, step: int) -> None:
    for i in range(count):
        values[at + i] = start + i * step
