"""Depthwise convolution: a lane is a channel, and a 3x3 filter stays in registers for a row."""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, every, finish
from dusknet.kernels.cpu.jobs import helper, inlined, kernel, place, share_of
from dusknet.kernels.cpu.vectors import (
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

_USUAL_TAPS = 9
_WIDTH = LANES if HAS_AVX512 else 8  # the channels of which nine taps fit in registers


@kernel
def convolve(address: Any, share: int, shares: int, _: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    usual = job.taps == _USUAL_TAPS and not (
        job.activation or job.residual.origin or job.signs.origin
    )
    for line in share_of(job.images * job.height, share, shares):
        image, row = divmod(line, job.height)
        if usual:
            for first in range(0, job.filters, _WIDTH):
                _usual_row(job, image, row, first)
        else:
            for group in range(-(-job.filters // LANES)):
                _any_row(job, image, row, group)


@helper
def _usual_row(job: Job, image: int, row: int, first: int) -> None:
    (group, lane), slope = divmod(first, LANES), first_lanes(splat(job.slope), _WIDTH)
    gain, bias = _narrow(job.scale, first), _narrow(job.bias, first)
    weights, offsets = on_stack(_USUAL_TAPS, bias), on_stack(_USUAL_TAPS, np.intp(0))
    for tap in range(_USUAL_TAPS):
        weights[tap] = gain * _narrow(job.weights, LANES * (group * _USUAL_TAPS + tap) + lane)
        offsets[tap] = pointer(job.offsets, np.intp)[tap]
    source = job.windows.origin + 4 * (place(job.windows, image, row, 0) + first)
    target = pointer(job.floats.origin + 4 * (place(job.floats, image, row, 0) + first), np.float32)
    step, target_step, real = 4 * job.windows.column, job.floats.column, job.filters - first
    for column in range(job.width):
        z = bias
        for tap in range(_USUAL_TAPS):
            z = z + _narrow(source + column * step, offsets[tap]) * weights[tap]
        store_first(target, column * target_step, maximum(z, z * slope), real)


@inlined
def _narrow(address: int, index: int) -> Any:
    return first_lanes(load(pointer(address, np.float32), index), _WIDTH)


@helper
def _any_row(job: Job, image: int, row: int, group: int) -> None:
    weights = pointer(job.weights + 4 * LANES * job.taps * group, np.float32)
    offsets, source = pointer(job.offsets, np.intp), pointer(job.windows.origin, np.float32)
    for column in range(job.width):
        corner, sums = place(job.windows, image, row, column) + LANES * group, every(0)
        for tap in range(job.taps):
            sums = sums + load(source, corner + offsets[tap]) * load(weights, LANES * tap)
        finish(
            job,
            place(job.residual, image, row, column),
            place(job.floats, image, row, column),
            place(job.signs, image, row, column),
            group,
            sums,
        )
