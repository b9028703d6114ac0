"""The epilogue that the float and int8 convolution kernels share.

It applies the scale, bias, activation and residual, and stores floats, bytes or packed bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import FLOATS, INTS, WIDTH, Code, Value, Variable
from dusknet.kernels.cpu.conv_job import Pixel

# Adding this to a float32 rounds it to an integer n, and leaves n + 127 in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP2 = Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef


def emit_epilogue(
    code: Code,
    job: Any,
    activation: str | None,
    first: Value,
    pixels: Sequence[Pixel],
    sums: Sequence[Value],
    writes_bits: bool = False,
    has_bytes: bool = False,
) -> None:
    """Finish and store each pixel's vector of sums, whose first lane is the filter `first`.

    A pixel may be listed twice, because all residuals are read before any output is written.
    The sums may be integers. With `has_bytes`, the residual and the output may each be bytes.
    """
    scale, bias = code.load(FLOATS, job.scale, first), code.load(FLOATS, job.bias, first)
    valid, results = job.filters - first, []
    for total in sums:
        total = total.cast("sitofp", FLOATS) if total.llvm.type == INTS else total
        results.append(Variable(_activate(code, job, activation, first, total * scale + bias)))
    with code.when((job.residual.address > 0) & (valid > 0)):
        for params in _branch_on_format(code, job.residual_quantization, has_bytes):
            for pixel, result in zip(pixels, results, strict=True):
                y = result.value + _load_floats(code, pixel.residual, first, params)
                result.value = y.max(y * job.slope_after_add)
    values = [(pixel, result.value) for pixel, result in zip(pixels, results, strict=True)]
    with code.when((job.out.address > 0) & (valid > 0)):
        for params in _branch_on_format(code, job.out_quantization, has_bytes):
            stores = [(pixel.out, first, _convert_output(y, params)) for pixel, y in values]
            code.store_first(stores, valid)
    if writes_bits:
        with code.when(job.bits_affine > 0):
            at = first + first // WORD * WORD
            a, b = (code.load(FLOATS, job.bits_affine, at + row * WORD) for row in range(2))
            for result in results:
                result.value = a * result.value + b
        for pixel, result in zip(pixels, results, strict=True):
            signs = (result.value >= 0) & code.mask_first(valid)
            code.store(pixel.bits, first // WIDTH, signs.cast("bitcast", ir.IntType(WIDTH)))


def _branch_on_format(code: Code, params: Any, may_be_bytes: bool) -> Iterator[Any]:
    """Emit a `for` statement's body with `params` for bytes, and with None for floats."""
    if not may_be_bytes:
        yield None
        return
    with code.if_else(params.scale > 0) as (for_bytes, for_floats):
        with for_bytes:
            yield params
        with for_floats:
            yield None


def _load_floats(code: Code, address: Value, first: Value, params: Any) -> Value:
    if params is None:
        return code.load(FLOATS, address, first)
    return int8.dequantize(int8.load_bytes(INTS, address, first), params)


def _convert_output(y: Value, params: Any) -> Value:
    return y if params is None else int8.quantize(y, params)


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
