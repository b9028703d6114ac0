"""Direct float convolution. Each tile of the output covers a few pixels and 32 filters.

Each input value is broadcast to a vector and multiplied by the matching weight of all 32 filters.
A tile's sums stay in registers until the epilogue applies the bias and the activation.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, apply_epilogue, full
from dusknet.kernels.cpu.jobs import get_chunk, helper, inlined, kernel
from dusknet.kernels.cpu.strips import TILE, WIDE_TILE, Strip, count_strips, fill_strip, view_strip
from dusknet.kernels.cpu.vectors import (
    HALF,
    HAS_AVX512,
    LANES,
    Pointer,
    alloca,
    load,
    maximum,
    narrow,
    pointer,
    splat,
    store_first,
)


@kernel
def convolve(address: Any, chunk: int, chunks: int, scratch: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    strip, count = view_strip(scratch), 0
    groups = -(-job.filters // LANES)
    for item in get_chunk(count_strips(job) * groups, chunk, chunks):
        if item % groups == 0 or count == 0:
            count = fill_strip(job, strip, item // groups)
        first = item % groups * LANES
        # Without AVX-512, take 16 filters at a time: 32 would leave too few registers for sums.
        if _is_simple(job) and (job.filters - first <= HALF or not HAS_AVX512):
            for half in range(first, min(first + LANES, job.filters), HALF):
                _convolve_half_group(job, strip, count, half)
        else:
            _convolve_group(job, strip, count, item % groups)


@inlined
def _is_simple(job: Job) -> bool:
    """Whether the layer's activation is max(z, slope * z) and it writes no packed bits."""
    return not (job.activation or job.bits.address)


@helper
def _convolve_group(job: Job, strip: Strip, count: int, group: int) -> None:
    sums, totals = alloca(TILE, full(0)), alloca(TILE, full(0))
    for start in range(0, count, TILE):
        _accumulate(TILE, LANES, sums, job, strip, start, LANES * group)
        if _is_simple(job):
            _apply_simple_epilogue(TILE, LANES, sums, job, strip, start, count, LANES * group)
            continue
        # Read from a copy, because a run-time index would force `sums` out of registers.
        for pixel in range(TILE):
            totals[pixel] = sums[pixel]
        for i in range(start, min(start + TILE, count)):
            total = totals[i - start]
            apply_epilogue(job, strip.residual[i], strip.out[i], strip.bits[i], group, total)


@helper
def _convolve_half_group(job: Job, strip: Strip, count: int, first: int) -> None:
    """Apply 16 filters to a strip of pixels. With half the filters, more pixels fit in a tile."""
    sums = alloca(WIDE_TILE, narrow(full(0), HALF))
    for start in range(0, count, WIDE_TILE):
        _accumulate(WIDE_TILE, HALF, sums, job, strip, start, first)
        _apply_simple_epilogue(WIDE_TILE, HALF, sums, job, strip, start, count, first)


@inlined
def _accumulate(
    tile: int, lanes: int, sums: Pointer, job: Job, strip: Strip, start: int, first: int
) -> None:
    offsets = pointer(job.offsets, np.intp)
    group, lane = divmod(first, LANES)
    weights = pointer(job.weights + 4 * (LANES * job.taps * group + lane), np.float32)
    for pixel in range(tile):
        sums[pixel] = narrow(full(0), lanes)
    for tap in range(job.taps):
        weight = narrow(load(weights, LANES * tap), lanes)
        for pixel in range(tile):
            window = pointer(strip.windows[start + pixel], np.float32)
            sums[pixel] = sums[pixel] + narrow(splat(window[offsets[tap]]), lanes) * weight


@inlined
def _apply_simple_epilogue(
    tile: int, lanes: int, sums: Pointer, job: Job, strip: Strip, start: int, end: int, first: int
) -> None:
    """Scale, bias, activate and store one tile's sums. Skip the pixels from index `end` on."""
    has_residual = job.residual.address != 0
    slope = narrow(splat(job.slope), lanes)
    scale = narrow(load(pointer(job.scale, np.float32), first), lanes)
    bias = narrow(load(pointer(job.bias, np.float32), first), lanes)
    out, valid = pointer(job.out.address + 4 * first, np.float32), job.filters - first
    residual = pointer(job.residual.address + 4 * first, np.float32)
    for pixel in range(tile):
        if start + pixel < end:
            z = sums[pixel] * scale + bias
            y = maximum(z, z * slope)
            if has_residual:
                y = y + narrow(load(residual, strip.residual[start + pixel]), lanes)
            store_first(out, strip.out[start + pixel], y, valid)
