"""Direct convolution of floats, a tile of some pixels by 32 filters at a time.

Each value of a pixel's window is broadcast against that tap of the 32 filters, so a tile's sums
stay in registers from its first tap to its epilogue.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, every, finish
from dusknet.kernels.cpu.jobs import helper, inlined, kernel, share_of
from dusknet.kernels.cpu.strips import (
    TILE,
    WIDE_TILE,
    Pointer,
    Strip,
    locate,
    strip_at,
    strip_count,
)
from dusknet.kernels.cpu.vectors import (
    HALF,
    HAS_AVX512,
    LANES,
    first_lanes,
    load,
    maximum,
    on_stack,
    pointer,
    splat,
    store_first,
)


@kernel
def convolve(address: Any, share: int, shares: int, scratch: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    strip, groups, count = strip_at(scratch), -(-job.filters // LANES), 0
    for item in share_of(strip_count(job) * groups, share, shares):
        if item % groups == 0 or count == 0:
            count = locate(job, strip, item // groups)
        first = item % groups * LANES
        # With AVX2's sixteen registers, a whole group's weights leave room for too few sums.
        if _is_plain(job) and (job.filters - first <= HALF or not HAS_AVX512):
            for half in range(first, min(first + LANES, job.filters), HALF):
                _half_a_group(job, strip, count, half)
        else:
            _whole_group(job, strip, count, item % groups)


@inlined
def _is_plain(job: Job) -> bool:
    return not (job.activation or job.signs.origin)


@helper
def _whole_group(job: Job, strip: Strip, count: int, group: int) -> None:
    sums, totals = on_stack(TILE, every(0)), on_stack(TILE, every(0))
    for start in range(0, count, TILE):
        _accumulate(TILE, LANES, sums, job, strip, start, LANES * group)
        if _is_plain(job):
            _finish_plainly(TILE, LANES, sums, job, strip, start, count, LANES * group)
            continue
        for pixel in range(TILE):  # `sums` would leave its registers if a variable indexed it
            totals[pixel] = sums[pixel]
        for i in range(start, min(start + TILE, count)):
            finish(
                job, strip.residual[i], strip.floats[i], strip.signs[i], group, totals[i - start]
            )


@helper
def _half_a_group(job: Job, strip: Strip, count: int, first: int) -> None:
    """Vectors of half the width leave room for more pixels."""
    sums = on_stack(WIDE_TILE, first_lanes(every(0), HALF))
    for start in range(0, count, WIDE_TILE):
        _accumulate(WIDE_TILE, HALF, sums, job, strip, start, first)
        _finish_plainly(WIDE_TILE, HALF, sums, job, strip, start, count, first)


@inlined
def _accumulate(
    pixels: int, lanes: int, sums: Pointer, job: Job, strip: Strip, start: int, first: int
) -> None:
    offsets = pointer(job.offsets, np.intp)
    group, lane = divmod(first, LANES)
    weights = pointer(job.weights + 4 * (LANES * job.taps * group + lane), np.float32)
    for pixel in range(pixels):
        sums[pixel] = first_lanes(every(0), lanes)
    for tap in range(job.taps):
        weight = first_lanes(load(weights, LANES * tap), lanes)
        for pixel in range(pixels):
            window = pointer(strip.windows[start + pixel], np.float32)
            sums[pixel] = sums[pixel] + first_lanes(splat(window[offsets[tap]]), lanes) * weight


@inlined
def _finish_plainly(
    pixels: int,
    lanes: int,
    sums: Pointer,
    job: Job,
    strip: Strip,
    start: int,
    count: int,
    first: int,
) -> None:
    """`finish`, straight from the registers."""
    adds = job.residual.origin != 0
    slope = first_lanes(splat(job.slope), lanes)
    gain = first_lanes(load(pointer(job.scale, np.float32), first), lanes)
    bias = first_lanes(load(pointer(job.bias, np.float32), first), lanes)
    floats, real = pointer(job.floats.origin + 4 * first, np.float32), job.filters - first
    residual = pointer(job.residual.origin + 4 * first, np.float32)
    for pixel in range(pixels):
        if start + pixel < count:
            z = sums[pixel] * gain + bias
            y = maximum(z, z * slope)
            if adds:
                y = y + first_lanes(load(residual, strip.residual[start + pixel]), lanes)
            store_first(floats, strip.floats[start + pixel], y, real)
