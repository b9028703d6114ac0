"""Numba intrinsics for SIMD vectors of 32 lanes, raw pointers and atomics.

A vector has one lane for each bit of a `WORD` of packed bits. LLVM splits it over as many registers
as it takes: two with AVX-512, four with AVX2, eight with NEON. Loads and stores need only the
alignment of one lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from dusknet.kernels.buffers import WORD

_AVX2_LANES = 8
FEATURES = frozenset((config.CPU_FEATURES or get_host_cpu_features()).split(","))
HAS_AVX512 = "+avx512f" in FEATURES
HAS_POPCOUNT = "+avx512vpopcntdq" in FEATURES

Pointer = Any
Emit = Callable[..., Any]
Lowering = tuple[Any, Emit]


class Vector(types.Type):
    def __init__(self, lane: types.Number, width: int = WORD) -> None:
        self.lane, self.width = lane, width
        super().__init__(f"Vector({lane}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager[kind.lane].get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, kind.width))


_INTS, _FLOATS = Vector(types.int32), Vector(types.float32)


def _codegen(emit: Emit) -> Emit:
    """Wrap a code generator that takes only the IR builder and the argument values."""
    return lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _narrow(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    order = ir.VectorType(cgutils.int32_t, width)([*range(width)])
    return builder.shuffle_vector(value, value, order)


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), 4)


def _store_masked(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, count: Any) -> None:
    width = value.type.count
    ones = builder.sub(builder.shl(count.type(1), count), count.type(1))
    bits = builder.trunc(ones, ir.IntType(width))
    mask = builder.bitcast(bits, ir.VectorType(cgutils.bool_t, width))
    arguments = [value, builder.bitcast(address, value.type.as_pointer()), cgutils.int32_t(4), mask]
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    name = f"llvm.masked.store.v{width}f32.p0"
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Lowering:
    kind = types.CPointer(dtype.dtype)
    return kind(address, dtype), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(kind)
    )


@intrinsic(prefer_literal=True)
def alloca(_: Any, count: Any, like: Any) -> Lowering:
    """Return a stack array of the same type as `like`. Constant indices keep it in registers."""
    return types.CPointer(like)(count, like), _codegen(
        lambda builder, _, value: builder.bitcast(
            cgutils.alloca_once(builder, ir.ArrayType(value.type, count.literal_value)),
            value.type.as_pointer(),
        )
    )


@intrinsic
def load(_: Any, lanes: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        kind = context.get_value_type(signature.return_type).as_pointer()
        address = builder.gep(arguments[0], arguments[1:])
        return builder.load(builder.bitcast(address, kind), align=4)

    return Vector(lanes.dtype)(lanes, types.intp), emit


@intrinsic
def store(_: Any, lanes: Any, index: Any, vector: Any) -> Lowering:
    return types.void(lanes, types.intp, vector), _codegen(
        lambda builder, start, index, value: _store(builder, builder.gep(start, [index]), value)
    )


@intrinsic
def store_first(_: Any, lanes: Any, index: Any, vector: Any, count: Any) -> Lowering:
    """Store the first `count` lanes of a float vector. `count` may exceed the vector's width."""

    def emit(builder: ir.IRBuilder, start: Any, index: Any, value: Any, count: Any) -> None:
        address = builder.gep(start, [index])
        masked, done = builder.append_basic_block(), builder.append_basic_block()
        width = count.type(vector.width)
        stored = builder.select(builder.icmp_signed("<", count, width), count, width)
        choice = builder.switch(stored, masked)
        # AVX2's masked stores are very slow on AMD. Use plain ones when storing whole registers.
        for kept in range(vector.width, 0, -(vector.width if HAS_AVX512 else _AVX2_LANES)):
            unmasked = builder.append_basic_block()
            choice.add_case(count.type(kept), unmasked)
            builder.position_at_end(unmasked)
            _store(builder, address, _narrow(builder, value, kept))
            builder.branch(done)
        builder.position_at_end(masked)
        _store_masked(builder, address, value, count)
        builder.branch(done)
        builder.position_at_end(done)

    return types.void(lanes, types.intp, vector, types.intp), _codegen(emit)


@intrinsic
def invoke(_: Any, function: Any, job: Any, chunk: Any, chunks: Any, scratch: Any) -> Lowering:
    def emit(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.void(*[types.intp] * 5), _codegen(emit)


@intrinsic
def add_atomically(_: Any, address: Any, amount: Any) -> Lowering:
    """Add `amount` to the counter at `address`, and return the counter's previous value."""
    return types.intp(types.intp, types.intp), _codegen(
        lambda builder, at, more: builder.atomic_rmw(
            "add", builder.inttoptr(at, more.type.as_pointer()), more, "acq_rel"
        )
    )


@intrinsic
def read_atomically(_: Any, address: Any) -> Lowering:
    return types.intp(types.intp), _codegen(
        lambda builder, at: builder.load_atomic(
            builder.inttoptr(at, at.type.as_pointer()), "acquire", 8
        )
    )


@intrinsic
def prefetch(_: Any, lanes: Any, index: Any) -> Lowering:
    def emit(builder: ir.IRBuilder, start: ir.Value, index: ir.Value) -> None:
        address = builder.bitcast(builder.gep(start, [index]), cgutils.voidptr_t)
        read, keep, data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, read, keep, data])

    return types.void(lanes, types.intp), _codegen(emit)


@intrinsic
def splat(_: Any, lane: Any) -> Lowering:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        blank = ir.Constant(ir.VectorType(value.type, WORD), ir.Undefined)
        first = builder.insert_element(blank, value, cgutils.int32_t(0))
        return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, WORD)(None))

    return Vector(lane)(lane), _codegen(emit)


@intrinsic
def to_floats(_: Any, ints: Any) -> Lowering:
    kind = ir.VectorType(ir.FloatType(), WORD)
    return _FLOATS(_INTS), _codegen(lambda builder, value: builder.sitofp(value, kind))


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Lowering:
    return first(first, first), _codegen(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@intrinsic
def compare_ge(_: Any, first: Any, second: Any) -> Lowering:
    """Return a word whose bit i is set where `first[i] >= second[i]`."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        compare = builder.fcmp_ordered if first == _FLOATS else builder.icmp_signed
        return builder.bitcast(compare(">=", a, b), ir.IntType(WORD))

    return types.int32(first, first), _codegen(emit)


@intrinsic
def zero_if_negative(_: Any, floats: Any, ints: Any) -> Lowering:
    """Return `ints`, with 0 in each lane where `floats` is negative."""
    return _INTS(_FLOATS, _INTS), _codegen(
        lambda builder, x, y: builder.select(
            builder.fcmp_ordered(">=", x, x.type(None)), y, y.type(None)
        )
    )


@intrinsic
def count_bits(_: Any, ints: Any) -> Lowering:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        kind, name = ir.FunctionType(value.type, [value.type]), f"llvm.ctpop.v{WORD}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return _INTS(_INTS), _codegen(emit)


def _define_operator(symbol: Callable[..., Any], for_ints: str, for_floats: str = "") -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Lowering:
        name, flags = (for_floats, ["contract"]) if a.lane == types.float32 else (for_ints, [])
        return a(a, a), _codegen(lambda builder, x, y: getattr(builder, name)(x, y, flags=flags))

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
