"""The signs of a few float filters, 32 pixels of a row at a time.

With so few filters and taps, direct.py would waste lanes and spend most of its time finishing
pixels. Here a lane is a pixel, and each filter adds one bit to a vector of words.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job
from dusknet.kernels.cpu.jobs import helper, kernel, place, share_of
from dusknet.kernels.cpu.vectors import (
    HAS_AVX512,
    LANES,
    load,
    on_stack,
    pointer,
    splat,
    store,
    unless_negative,
)

_FILTERS = 8 if HAS_AVX512 else 2  # at once


def takes(job: Job) -> bool:
    """Both maps must have their pixels side by side, which means one word to a pixel."""
    signs_only = not (job.activation or job.floats.origin or job.residual.origin)
    in_rows = job.windows.column == job.signs.column == 1 and job.width >= LANES
    return signs_only and in_rows and job.slope > 0


@kernel
def convolve(address: Any, share: int, shares: int, _: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    for line in share_of(job.images * job.height, share, shares):
        _convolve_line(job, line)


@helper
def _convolve_line(job: Job, line: int) -> None:
    image, row = divmod(line, job.height)
    offsets, weights = pointer(job.offsets, np.intp), pointer(job.weights, np.float32)
    gain, bias = pointer(job.scale, np.float32), pointer(job.bias, np.float32)
    zeros, real = splat(np.float32(0)), splat(np.int32((1 << job.filters) - 1))
    sums = on_stack(_FILTERS, zeros)
    for start in range(0, job.width, LANES):
        column = min(start, job.width - LANES)  # the last vector overlaps the one before
        window = pointer(
            job.windows.origin + 4 * place(job.windows, image, row, column), np.float32
        )
        words = splat(np.int32(0))
        for first in range(0, job.filters, _FILTERS):
            for i in range(_FILTERS):
                sums[i] = zeros
            for tap in range(job.taps):
                pixels = load(window, offsets[tap])
                for i in range(_FILTERS):
                    sums[i] = sums[i] + pixels * splat(weights[LANES * tap + first + i])
            for i in range(_FILTERS):
                z = sums[i] * splat(gain[first + i]) + splat(bias[first + i])
                words = words | unless_negative(z, splat(np.int32(1 << (first + i))))
        store(
            pointer(job.signs.origin, np.int32), place(job.signs, image, row, column), words & real
        )
