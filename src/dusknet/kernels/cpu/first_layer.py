"""A binary network's first layer: a float convolution with few filters that writes packed bits.

With so few small filters, direct.py would waste SIMD lanes and spend most of its time in the
epilogue. Here the 32 lanes of a vector are adjacent pixels, and each filter sets one bit per lane.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu.conv_job import JOB, Job
from dusknet.kernels.cpu.jobs import get_chunk, helper, kernel, locate
from dusknet.kernels.cpu.vectors import (
    HAS_AVX512,
    alloca,
    load,
    pointer,
    splat,
    store,
    zero_if_negative,
)

_FILTERS = 8 if HAS_AVX512 else 2  # The number of filters that are computed together.


def supports(job: Job) -> bool:
    """Whether this kernel can run `job`. Input and output must each have a column stride of 1."""
    bits_only = not (job.out.address or job.residual.address)
    in_rows = job.windows.column == job.bits.column == 1 and job.width >= WORD
    return bits_only and in_rows and job.slope > 0


@kernel
def convolve(address: Any, chunk: int, chunks: int, _: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    for line in get_chunk(job.images * job.height, chunk, chunks):
        _convolve_line(job, line)


@helper
def _convolve_line(job: Job, line: int) -> None:
    image, row = divmod(line, job.height)
    offsets, weights = pointer(job.offsets, np.intp), pointer(job.weights, np.float32)
    scale, bias = pointer(job.scale, np.float32), pointer(job.bias, np.float32)
    zeros, valid = splat(np.float32(0)), splat(np.int32((1 << job.filters) - 1))
    sums = alloca(_FILTERS, zeros)
    for start in range(0, job.width, WORD):
        column = min(start, job.width - WORD)  # The last vector may overlap the previous one.
        corner = locate(job.windows, image, row, column)
        window = pointer(job.windows.address + 4 * corner, np.float32)
        words = splat(np.int32(0))
        for first in range(0, job.filters, _FILTERS):
            for i in range(_FILTERS):
                sums[i] = zeros
            for tap in range(job.taps):
                pixels = load(window, offsets[tap])
                for i in range(_FILTERS):
                    sums[i] = sums[i] + pixels * splat(weights[WORD * tap + first + i])
            for i in range(_FILTERS):
                z = sums[i] * splat(scale[first + i]) + splat(bias[first + i])
                words = words | zero_if_negative(z, splat(np.int32(1 << (first + i))))
        at = locate(job.bits, image, row, column)
        store(pointer(job.bits.address, np.int32), at, words & valid)
