"""The arguments of the convolution kernels, and the epilogue that the kernels share.

The epilogue applies the scale, bias, activation and residual, and stores floats or packed bits.
"""

from typing import Any, NamedTuple

import numpy as np

from dusknet.kernels.cpu.jobs import Buffer, helper, inlined, to_dtype
from dusknet.kernels.cpu.vectors import (
    LANES,
    compare_ge,
    load,
    maximum,
    pointer,
    power_of_two,
    splat,
    store_first,
)

ACTIVATIONS = None, "logistic", "swish", "mish", "head"
_SWISH, _MISH, _HEAD = range(2, 5)
_ROUNDER = 1.5 * 2**23  # Adding this to a float32 and subtracting it again rounds to an integer.


class Job(NamedTuple):
    """The arguments of a CPU convolution kernel, which reads them as a C struct."""

    images: int
    height: int
    width: int
    filters: int
    # The input. Indexing it by an output pixel gives the top left corner of that pixel's window.
    windows: Buffer
    residual: Buffer  # The residual may be the same buffer as `out`.
    out: Buffer
    bits: Buffer
    taps: int  # The size of one input window, in floats or in 32-bit words of packed bits.
    slope: float
    activation: int  # An index into ACTIVATIONS, where 0 means max(z, slope * z).
    # The remaining fields are the addresses of arrays.
    offsets: int  # The offset of each tap from the corner of its window.
    weights: int  # The weights, as [group][tap][filter], where a group is 32 filters.
    table_rows: int  # The offset of each output pixel's row in `table`. Only XNOR uses it.
    table: int  # A table from xnor_tables.py, or the coefficients in `ConvSpec.head_activation`.
    scale: int
    bias: int


JOB = to_dtype(Job)


@inlined
def apply_epilogue(job: Job, residual: int, out: int, bits: int, group: int, sums: Any) -> None:
    """Activate and store one pixel's sums. `residual`, `out` and `bits` are its buffer offsets."""
    first = LANES * group
    z = sums * load(pointer(job.scale, np.float32), first)
    z = z + load(pointer(job.bias, np.float32), first)
    y = _activate(job, z, first) if job.activation else maximum(z, z * splat(job.slope))
    if job.residual.address:
        y = y + load(pointer(job.residual.address, np.float32), residual + first)
    if job.out.address:
        store_first(pointer(job.out.address, np.float32), out + first, y, job.filters - first)
    if job.bits.address:
        store_bits(job, bits, group, compare_ge(y, full(0)))


@inlined
def store_bits(job: Job, bits: int, group: int, word: int) -> None:
    valid = min(job.filters - LANES * group, LANES)
    pointer(job.bits.address, np.int32)[bits + group] = word & ((1 << valid) - 1)


@helper
def full(value: float) -> Any:
    return splat(np.float32(value))


@helper
def _activate(job: Job, z: Any, first: int) -> Any:
    e, activation = _exp(z), job.activation
    if activation == _MISH:  # tanh(log(1 + e)) equals n / (n + 2), where n = e * (e + 2).
        e = e * (e + full(2))
    gate = e / (e + full(2 if activation == _MISH else 1))
    if activation == _HEAD:
        rows, width = pointer(job.table + 4 * first, np.float32), -(-job.filters // LANES) * LANES
        return load(rows, 0) * gate + load(rows, width) * z + load(rows, 2 * width)
    return z * gate if activation in (_SWISH, _MISH) else gate


@helper
def _exp(z: Any) -> Any:
    """Approximate exp(z), with z clamped to [-80, 40] so that the result's square is finite."""
    z = full(0) - maximum(full(-40), full(0) - maximum(full(-80), z))
    whole = z * full(1 / np.log(2)) + full(_ROUNDER) - full(_ROUNDER)
    rest = z - whole * full(np.log(2))
    series = full(1 / 720)
    for term in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series * rest + full(term)
    return series * power_of_two(whole)
