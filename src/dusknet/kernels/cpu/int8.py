"""The instructions of the int8 kernels: dot products of bytes, and conversions to and from bytes.

A kernel reads four channels of bytes as one 32-bit word, and so finds its inputs as it does floats.
VNNI multiplies such a word by four weights and adds the products, in one instruction. Without
VNNI, `vpmaddubsw` first adds the products in pairs. It saturates at 16 bits, but `quantize_weights`
keeps the sum of each pair of weights small enough that no input can reach that.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from dusknet.kernels.cpu.codegen import FLOATS, INTS, WIDTH, Operand, Value
from dusknet.kernels.cpu.vectors import FEATURES, HAS_AVX512
from dusknet.kernels.specs import MAX_ACTIVATION, Quantization

HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in FEATURES
IS_SUPPORTED = ("+avx512bw" if HAS_AVX512 else "+avx2") in FEATURES
BYTES = ir.VectorType(ir.IntType(8), 4 * WIDTH)
SHORTS = ir.VectorType(ir.IntType(16), 2 * WIDTH)
# Adding this to a float32 rounds it to an integer, which is then in the sum's lowest bits.
_ROUNDER = np.float32(1.5 * 2**23)


class QuantizationParams(NamedTuple):
    """A `Quantization` as a part of a job. A buffer of floats has a scale of 0."""

    scale: float = 0
    inverse_scale: float = 0
    zero_point: int = 0

    @classmethod
    def of(cls, quantization: Quantization | None) -> Self:
        if quantization is None:
            return cls()
        return cls(quantization.scale, 1 / quantization.scale, quantization.zero_point)


def pack_weights(weight: NDArray[Any]) -> NDArray[np.int32]:
    """Pack the last axis of int8 weights into words."""
    padded = np.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, -weight.shape[-1] % 4)])
    return np.ascontiguousarray(padded).view(np.int32)


def add_byte_products(total: Value, x: Value, weights: Value) -> Value:
    """Add to each lane of `total` the dot product of four bytes of `x` and of `weights`."""
    if HAS_VNNI:
        return x.code.call(f"llvm.x86.avx512.vpdpbusd.{32 * WIDTH}", INTS, total, x, weights)
    name = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = x.code.call(name, SHORTS, *(each.cast("bitcast", BYTES) for each in (x, weights)))
    return add_short_products(total, pairs, x.code.convert(1, SHORTS))


def add_short_products(total: Value, x: Value, weights: Value) -> Value:
    """Add to each lane of `total` the dot product of two 16-bit numbers of each operand."""
    name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
    return total + x.code.call(name, INTS, *(each.cast("bitcast", SHORTS) for each in (x, weights)))


def load_bytes(kind: ir.VectorType, address: Value, index: Operand = 0) -> Value:
    """Load a byte into each lane of a vector of wider integers."""
    narrow = ir.VectorType(BYTES.element, kind.count)
    return address.code.load(narrow, address, index).cast("zext", kind)


def dequantize(levels: Value, params: Any) -> Value:
    return (levels - _get_zero_point(params)).cast("sitofp", FLOATS) * params.scale


def quantize(y: Value, params: Any) -> Value:
    """Round a vector of floats to as many bytes."""
    rounded = (y * params.inverse_scale + float(_ROUNDER)).max(0).cast("bitcast", INTS)
    lowest = y.code.convert(int(_ROUNDER.view(np.int32)), INTS) - _get_zero_point(params)
    levels = (rounded - lowest).max(0).min(MAX_ACTIVATION)  # LLVM makes saturating packs of this.
    return levels.cast("trunc", ir.VectorType(BYTES.element, WIDTH))


def _get_zero_point(params: Any) -> Value:
    return params.zero_point.cast("trunc", INTS.element)
