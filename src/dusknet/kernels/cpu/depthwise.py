"""Depthwise convolution, in which each vector lane computes one channel."""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, apply_epilogue, full
from dusknet.kernels.cpu.jobs import get_chunk, helper, inlined, kernel, locate
from dusknet.kernels.cpu.vectors import (
    HAS_AVX512,
    LANES,
    alloca,
    load,
    maximum,
    narrow,
    pointer,
    splat,
    store_first,
)

_TAPS_3X3 = 9
_WIDTH = LANES if HAS_AVX512 else 8  # The 3x3 weights of this many channels fit in registers.


@kernel
def convolve(address: Any, chunk: int, chunks: int, _: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    has_extras = job.activation or job.residual.address or job.bits.address
    is_simple_3x3 = job.taps == _TAPS_3X3 and not has_extras
    for line in get_chunk(job.images * job.height, chunk, chunks):
        image, row = divmod(line, job.height)
        if is_simple_3x3:
            for first in range(0, job.filters, _WIDTH):
                _convolve_row_3x3(job, image, row, first)
        else:
            for group in range(-(-job.filters // LANES)):
                _convolve_row(job, image, row, group)


@helper
def _convolve_row_3x3(job: Job, image: int, row: int, first: int) -> None:
    """Compute one output row of a 3x3 layer, keeping the weights in registers for speed."""
    group, lane = divmod(first, LANES)
    slope = narrow(splat(job.slope), _WIDTH)
    scale, bias = _load_narrow(job.scale, first), _load_narrow(job.bias, first)
    weights, offsets = alloca(_TAPS_3X3, bias), alloca(_TAPS_3X3, np.intp(0))
    for tap in range(_TAPS_3X3):
        weights[tap] = scale * _load_narrow(job.weights, LANES * (group * _TAPS_3X3 + tap) + lane)
        offsets[tap] = pointer(job.offsets, np.intp)[tap]
    source = job.windows.address + 4 * (locate(job.windows, image, row, 0) + first)
    target = pointer(job.out.address + 4 * (locate(job.out, image, row, 0) + first), np.float32)
    step, target_step = 4 * job.windows.column, job.out.column
    valid = job.filters - first
    for column in range(job.width):
        z = bias
        for tap in range(_TAPS_3X3):
            z = z + _load_narrow(source + column * step, offsets[tap]) * weights[tap]
        store_first(target, column * target_step, maximum(z, z * slope), valid)


@inlined
def _load_narrow(address: int, index: int) -> Any:
    return narrow(load(pointer(address, np.float32), index), _WIDTH)


@helper
def _convolve_row(job: Job, image: int, row: int, group: int) -> None:
    weights = pointer(job.weights + 4 * LANES * job.taps * group, np.float32)
    offsets, source = pointer(job.offsets, np.intp), pointer(job.windows.address, np.float32)
    for column in range(job.width):
        corner, sums = locate(job.windows, image, row, column) + LANES * group, full(0)
        for tap in range(job.taps):
            sums = sums + load(source, corner + offsets[tap]) * load(weights, LANES * tap)
        residual = locate(job.residual, image, row, column)
        out, bits = locate(job.out, image, row, column), locate(job.bits, image, row, column)
        apply_epilogue(job, residual, out, bits, group, sums)
