"""A convolution's job, and what becomes of its sums."""

from typing import Any, NamedTuple

import numpy as np

from dusknet.kernels.cpu.jobs import Map, helper, inlined, record_type
from dusknet.kernels.cpu.vectors import (
    LANES,
    at_least,
    load,
    maximum,
    pointer,
    power_of_two,
    splat,
    store_first,
)

CURVES = None, "logistic", "swish", "mish", "blend"
_SWISH, _MISH, _BLEND = range(2, 5)
_ROUNDER = 1.5 * 2**23  # adding this leaves a float32 no bits for a fraction


class Job(NamedTuple):
    images: int
    height: int
    width: int
    filters: int
    windows: Map
    """The top left corner of each output pixel's window."""
    residual: Map
    """May be `floats` itself."""
    floats: Map
    signs: Map
    taps: int
    """The words or floats in a window."""
    slope: float
    activation: int
    # The rest are addresses.
    offsets: int
    """Of each tap, from the window's corner."""
    weights: int
    """[group][tap][filter]"""
    kinds: int
    table: int
    """[kind][filter]: the most misses if only signs are written, or else the bases; or a blend."""
    scale: int
    bias: int


JOB = record_type(Job)


@inlined
def finish(job: Job, residual: int, floats: int, signs: int, group: int, sums: Any) -> None:
    """The three numbers are the pixel's place in each map."""
    first = LANES * group
    z = sums * load(pointer(job.scale, np.float32), first)
    z = z + load(pointer(job.bias, np.float32), first)
    y = _curved(job, z, first) if job.activation else maximum(z, z * splat(job.slope))
    if job.residual.origin:
        y = y + load(pointer(job.residual.origin, np.float32), residual + first)
    if job.floats.origin:
        store_first(pointer(job.floats.origin, np.float32), floats + first, y, job.filters - first)
    if job.signs.origin:
        store_signs(job, signs, group, at_least(y, every(0)))


@inlined
def store_signs(job: Job, signs: int, group: int, word: int) -> None:
    real = min(job.filters - LANES * group, LANES)
    pointer(job.signs.origin, np.int32)[signs + group] = word & ((1 << real) - 1)


@helper
def every(value: float) -> Any:
    return splat(np.float32(value))


@helper
def _curved(job: Job, z: Any, first: int) -> Any:
    e, activation = _exp(z), job.activation
    if activation == _MISH:  # tanh(log(1 + e)), multiplied out
        e = e * (e + every(2))
    share = e / (e + every(2 if activation == _MISH else 1))
    if activation == _BLEND:
        rows, width = pointer(job.table + 4 * first, np.float32), -(-job.filters // LANES) * LANES
        return load(rows, 0) * share + load(rows, width) * z + load(rows, 2 * width)
    return z * share if activation in (_SWISH, _MISH) else share


@helper
def _exp(z: Any) -> Any:
    """Cut off where its square would overflow, and where it is 0 beside 1."""
    z = every(0) - maximum(every(-40), every(0) - maximum(every(-80), z))
    whole = z * every(1 / np.log(2)) + every(_ROUNDER) - every(_ROUNDER)
    rest = z - whole * every(np.log(2))
    series = every(1 / 720)
    for term in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series * rest + every(term)
    return series * power_of_two(whole)
