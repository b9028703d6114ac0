"""The arguments of the convolution kernels, and the epilogue that the float kernels share.

The epilogue applies the scale, bias, activation and residual, and stores floats or packed bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from dusknet.kernels.cpu.codegen import FLOATS, INT, INTS, WIDTH, Code, Operand, Value, Variable
from dusknet.kernels.cpu.jobs import Buffer, to_dtype

# Adding this to a float32 rounds it to an integer n, and leaves n + 127 in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP2 = Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef


class Lines(NamedTuple):
    """An array of offsets in bytes, one for each cache line that is to be prefetched."""

    address: int = 0
    length: int = 0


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
    row_step: int  # The offset from one row of a window to the next.
    slope: float
    slope_after_add: float
    # The next four fields are the addresses of arrays. Each kernel has its own order of weights.
    weights: int
    scale: int
    bias: int
    table: int  # A table from xnor_tables.py, or `ConvSpec.head_activation` by vector of filters.
    # The remaining fields are for some of the kernels.
    taps: int = 0  # The length of one dot product, in floats or in 32-bit words of packed bits.
    offsets: int = 0  # The address of each tap's offset from the corner of its window.
    starts: int = 0  # The address of each block of filters' first input channel.
    table_rows: int = 0  # The address of each output pixel's offset in an XNOR layer's `table`.
    block_tiles: int = 0  # The most tiles that Winograd's method transforms together.
    # A tile jumps between pixels, which hardware prefetchers do not follow, so kernels prefetch.
    window_lines: Lines = Lines()
    residual_lines: Lines = Lines()
    out_lines: Lines = Lines()


JOB = to_dtype(Job)


class Pixel(NamedTuple):
    """The addresses of an output pixel's first channel in each of the job's buffers."""

    residual: Value
    out: Value
    bits: Value


def find_address(buffer: Buffer, image: Any, row: Any, column: Any) -> Value:
    index: Any = image * buffer.image + row * buffer.row + column * buffer.column
    return buffer.address + 4 * index


def find_pixel(job: Job, image: Value, row: Value, column: Value) -> Pixel:
    return Pixel(*(find_address(getattr(job, name), image, row, column) for name in Pixel._fields))


def emit_prefetches(
    code: Code, lines: Any, base: Value, start: Operand = 0, stop: Operand = 1, parts: int = 1
) -> None:
    """Prefetch the lines from `base`. If they are cut into `parts`, take only a range of those."""
    for i in code.loop(lines.length * start // parts, lines.length * stop // parts):
        code.prefetch(base + code.load(INT, lines.address, i))


def emit_epilogue(
    code: Code,
    job: Any,
    activation: str | None,
    first: Value,
    pixels: Sequence[Pixel],
    sums: Sequence[Value],
    writes_bits: bool = False,
) -> None:
    """Finish and store each pixel's vector of sums, whose first lane is the filter `first`.

    A pixel may be listed twice, because all residuals are read before any output is written.
    """
    scale, bias = code.load(FLOATS, job.scale, first), code.load(FLOATS, job.bias, first)
    valid, results = job.filters - first, []
    for total in sums:
        results.append(Variable(_activate(code, job, activation, first, total * scale + bias)))
    with code.when((job.residual.address > 0) & (valid > 0)):
        for pixel, result in zip(pixels, results, strict=True):
            y = result.value + code.load(FLOATS, pixel.residual, first)
            result.value = y.max(y * job.slope_after_add)
    values = [(pixel, result.value) for pixel, result in zip(pixels, results, strict=True)]
    with code.when((job.out.address > 0) & (valid > 0)):
        code.store_first([(pixel.out, first, y) for pixel, y in values], valid)
    if writes_bits:
        for pixel, y in values:
            signs = (y >= 0) & code.mask_first(valid)
            code.store(pixel.bits, first // WIDTH, signs.cast("bitcast", ir.IntType(WIDTH)))


def _activate(code: Code, job: Any, activation: str | None, first: Value, z: Value) -> Value:
    if activation is None:
        return z.max(z * job.slope)
    e = _exp(code, z)
    if activation == "mish":  # tanh(log(1 + e)) equals n / (n + 2), where n = e * (e + 2).
        n = e * (e + 2)
        return z * (n / (n + 2))
    gate = e / (e + 1)
    if activation == "head":
        a, b, c = (code.load(FLOATS, job.table, 3 * first + row * WIDTH) for row in range(3))
        return a * gate + (b * z + c)
    return z * gate if activation == "swish" else gate


def _exp(code: Code, z: Value) -> Value:
    """Approximate exp(z), with z clamped to [-80, 40] so that the result's square is finite."""
    z = code.convert(40, FLOATS).min(code.convert(-80, FLOATS).max(z))  # This order keeps a NaN.
    rounded = z * np.log2(np.e) + _ROUNDER
    rest = z * np.log2(np.e) - (rounded - _ROUNDER)
    series = code.convert(_EXP2[-1], FLOATS)
    for term in _EXP2[-2::-1]:
        series = series * rest + term
    return series * (rounded.cast("bitcast", INTS) << 23).cast("bitcast", FLOATS)
