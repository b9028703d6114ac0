"""Depthwise convolution: a lane is a channel, and a 3x3 filter stays in registers for a row."""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.cpu.epilogue import JOB, Job, every, finish
from dusknet.kernels.cpu.jobs import helper, kernel, place, share_of
from dusknet.kernels.cpu.vectors import LANES, load, maximum, on_stack, pointer, splat, store_first

_USUAL_TAPS = 9


@kernel
def convolve(address: Any, share: int, shares: int, _: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    usual = job.taps == _USUAL_TAPS and not (job.curve or job.residual.origin or job.signs.origin)
    for line in share_of(job.images * job.height, share, shares):
        image, row = divmod(line, job.height)
        for group in range(-(-job.filters // LANES)):
            if usual:
                _usual_row(job, image, row, group)
            else:
                _any_row(job, image, row, group)


@helper
def _usual_row(job: Job, image: int, row: int, group: int) -> None:
    first, slope = LANES * group, splat(job.slope)
    gain, bias = (
        load(pointer(job.gain, np.float32), first),
        load(pointer(job.bias, np.float32), first),
    )
    weights, offsets = on_stack(_USUAL_TAPS, every(0)), on_stack(_USUAL_TAPS, np.intp(0))
    for tap in range(_USUAL_TAPS):
        weights[tap] = gain * load(
            pointer(job.weights, np.float32), first * _USUAL_TAPS + LANES * tap
        )
        offsets[tap] = pointer(job.offsets, np.intp)[tap]
    source = job.windows.origin + 4 * (place(job.windows, image, row, 0) + first)
    target = pointer(job.floats.origin + 4 * (place(job.floats, image, row, 0) + first), np.float32)
    step, target_step, real = 4 * job.windows.column, job.floats.column, job.filters - first
    for column in range(job.width):
        window, z = pointer(source + column * step, np.float32), bias
        for tap in range(_USUAL_TAPS):
            z = z + load(window, offsets[tap]) * weights[tap]
        store_first(target, column * target_step, maximum(z, z * slope), real)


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
