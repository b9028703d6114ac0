"""Generating kernels as LLVM IR from Python, for Numba to compile and cache.

A generator is a Python function that emits a kernel's code. Its ordinary loops and conditions run
while it generates, so they unroll and specialise the kernel, and its lists become registers.
`Code.loop` and `Code.when` emit the loops and branches that run later. Numba would take seconds to
infer the types of such unrolled code, and a generated kernel needs no inference.
"""

from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partialmethod
from importlib import import_module
from typing import Any, TypeAlias, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dusknet.kernels.cpu.jobs import kernel, to_dtype
from dusknet.kernels.cpu.vectors import HAS_AVX512, Lowering

WIDTH, REGISTERS = (16, 32) if HAS_AVX512 else (8, 16)
"""The floats in a vector, and the vectors that fit in registers. A vector is two NEON registers."""
INT, FLOAT, VOID = cgutils.intp_t, ir.FloatType(), ir.VoidType()
FLOATS, INTS = ir.VectorType(FLOAT, WIDTH), ir.VectorType(cgutils.int32_t, WIDTH)

Operand: TypeAlias = "Value | float"


class Value:
    """A scalar or vector of the generated code. Python's operators on it emit instructions.

    A scalar operand is broadcast to match a vector. Integer division rounds towards zero, and
    a shift to the right fills with zeros.
    """

    def __init__(self, code: "Code", llvm: ir.Value) -> None:
        self.code, self.llvm = code, llvm

    @property
    def _is_float(self) -> bool:
        return getattr(self.llvm.type, "element", self.llvm.type) == FLOAT

    def _compute(self, for_ints: str, for_floats: str, other: Operand) -> "Value":
        name, flags = (for_floats, ["contract"]) if self._is_float else (for_ints, [])
        operands = self.llvm, self.code.convert(other, self.llvm.type).llvm
        return Value(self.code, getattr(self.code.builder, name)(*operands, flags=flags))

    def _compare(self, symbol: str, other: Operand) -> "Value":
        builder = self.code.builder
        compare = builder.fcmp_ordered if self._is_float else builder.icmp_signed
        operands = self.llvm, self.code.convert(other, self.llvm.type).llvm
        return Value(self.code, compare(symbol, *operands))

    __add__ = __radd__ = partialmethod(_compute, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_compute, "mul", "fmul")
    __sub__ = partialmethod(_compute, "sub", "fsub")
    __truediv__ = __floordiv__ = partialmethod(_compute, "sdiv", "fdiv")
    __mod__ = partialmethod(_compute, "srem", "frem")
    __lshift__ = partialmethod(_compute, "shl", "")
    __rshift__ = partialmethod(_compute, "lshr", "")
    __and__ = partialmethod(_compute, "and_", "")
    __or__ = partialmethod(_compute, "or_", "")
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")

    def __divmod__(self, other: Operand) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs, so test it with Code.when")

    def shift_right_signed(self, bits: int) -> "Value":
        return self._compute("ashr", "", bits)

    def select(self, chosen: "Value", otherwise: Operand) -> "Value":
        """Return `chosen` where this condition holds, and `otherwise` elsewhere."""
        other = self.code.convert(otherwise, chosen.llvm.type)
        return Value(self.code, self.code.builder.select(self.llvm, chosen.llvm, other.llvm))

    def max(self, other: Operand) -> "Value":
        """Return the larger operand, or `other` if either is NaN."""
        return (self > other).select(self, other)

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def repeat(self, times: int) -> "Value":
        """Return a longer vector that holds this one several times."""
        lanes = [*range(self.llvm.type.count)] * times
        order = ir.VectorType(cgutils.int32_t, len(lanes))(lanes)
        return Value(self.code, self.code.builder.shuffle_vector(self.llvm, self.llvm, order))

    def cast(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(self.llvm, kind))


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = cgutils.alloca_once(self._code.builder, initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.llvm, self._slot)


class Code:
    """The body of one kernel, with the arguments that `jobs.py` describes.

    An address is an integer, and an index counts elements of the type that is loaded or stored.
    """

    def __init__(self, builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
        self.builder = builder
        job, self.chunk, self.chunks, self.scratch = (Value(self, each) for each in arguments)
        self._job = job.cast("ptrtoint", INT)
        # Generators unroll what they need. LLVM's unrolling would only add branches.
        disable = builder.module.add_metadata(["llvm.loop.unroll.disable"])
        self._no_unrolling = builder.module.add_metadata([disable])
        # LLVM requires a loop's metadata to start with a reference to itself.
        self._no_unrolling.operands = self._no_unrolling, disable

    def read_job(self, cls: type) -> Any:
        return self.read(cls, self._job)

    def read(self, cls: Any, address: Value) -> Any:
        """Load a number, or a NamedTuple of them that `to_dtype` laid out, as `Value`s."""
        if not issubclass(cls, tuple):
            return self.load(FLOAT if cls is float else INT, address)
        fields = get_type_hints(cls).items()
        return cls(*(self.read(kind, address + find_offset(cls, name)) for name, kind in fields))

    def share(self, items: Operand) -> tuple[Value, Value]:
        """Return the start and the end of this chunk's share of `items`."""
        return self.chunk * items // self.chunks, (self.chunk + 1) * items // self.chunks

    def convert(self, value: "Operand | Sequence[int]", kind: ir.Type) -> Value:
        """Make a constant of a Python number, or broadcast a scalar if `kind` is a vector."""
        if not isinstance(value, Value):
            is_splat = isinstance(kind, ir.VectorType) and np.isscalar(value)
            return Value(self, kind([value] * kind.count if is_splat else value))
        if value.llvm.type == kind:
            return value
        blank = kind(ir.Undefined)
        first = self.builder.insert_element(blank, value.llvm, cgutils.int32_t(0))
        zeros = ir.VectorType(cgutils.int32_t, kind.count)(None)
        return Value(self, self.builder.shuffle_vector(first, blank, zeros))

    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Emit the body of a `for` statement once, as a loop over range(start, stop, step)."""
        builder, index = self.builder, Variable(self.convert(start, INT))
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.value
        builder.cbranch((current < stop).llvm, body, done)
        builder.position_at_end(body)
        yield current
        index.value = current + step
        builder.branch(test).set_metadata("llvm.loop", self._no_unrolling)
        builder.position_at_end(done)

    def cover(self, count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Yield the start and size of pieces that cover `count` items, with a loop for each size.

        Only a piece of the last size can pass the end.
        """
        done = self.convert(0, INT)
        for size in sizes:
            end = count if size == sizes[-1] else count - (count - done) % size
            for start in self.loop(done, end, size):
                yield start, size
            done = end

    def when(self, condition: Value) -> Any:
        """Return a context whose code runs only if `condition` holds."""
        return self.builder.if_then(condition.llvm)

    def if_else(self, condition: Value) -> Any:
        """Return a context that yields the contexts of the then branch and the else branch."""
        return self.builder.if_else(condition.llvm)

    def load(self, kind: ir.Type, address: Value, index: Operand = 0) -> Value:
        return Value(self, self.builder.load(self._point(kind, address, index), align=1))

    def store(self, address: Value, index: Operand, value: Value) -> None:
        self.builder.store(value.llvm, self._point(value.llvm.type, address, index), 1)

    def store_first(self, stores: Sequence[tuple[Value, Operand, Value]], count: Value) -> None:
        """Do each (address, index, vector) store, of only the vector's first `count` lanes."""
        # AVX2's masked stores are very slow on AMD, so they are used only for a partial vector.
        with self.if_else(count >= WIDTH) as (whole, partial):
            with whole:
                for store in stores:
                    self.store(*store)
            with partial:
                mask, alignment = self.mask_first(count), self.convert(1, cgutils.int32_t)
                for address, index, value in stores:
                    kind = value.llvm.type
                    name = f"llvm.masked.store.v{WIDTH}{kind.element.intrinsic_name}.p0"
                    target = Value(self, self._point(kind, address, index))
                    self.call(name, VOID, value, target, alignment, mask)

    def mask_first(self, count: Value) -> Value:
        return self.convert([*range(WIDTH)], INTS) < count.cast("trunc", cgutils.int32_t)

    def prefetch(self, address: Value) -> None:
        """Start to bring the cache line at `address` into L2. The address may be invalid."""
        read, into_l2, data = (self.convert(flag, cgutils.int32_t) for flag in (0, 2, 1))
        line = address.cast("inttoptr", cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", VOID, line, read, into_l2, data)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics."""
        kind = ir.FunctionType(result, [each.llvm.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self, self.builder.call(function, [each.llvm for each in arguments]))

    def move_bytes(self, target: Value, source: Value, count: Operand) -> None:
        pointers = (each.cast("inttoptr", cgutils.voidptr_t).llvm for each in (target, source))
        cgutils.raw_memmove(self.builder, *pointers, self.convert(count, INT).llvm, 1)

    def zero_bytes(self, target: Value, count: Value) -> None:
        cgutils.memset(self.builder, target.cast("inttoptr", cgutils.voidptr_t).llvm, count.llvm, 0)

    def run_kernel(self, address: Value, job: Value, scratch: Value) -> None:
        """Run the whole of another kernel's job, as one chunk."""
        function = address.cast("inttoptr", ir.FunctionType(VOID, [INT] * 4).as_pointer())
        self.builder.call(function.llvm, [job.llvm, INT(0), INT(1), scratch.llvm])

    def _point(self, kind: ir.Type, address: Value, index: Operand) -> ir.Value:
        start = address.cast("inttoptr", getattr(kind, "element", kind).as_pointer())
        element = self.builder.gep(start.llvm, [self.convert(index, INT).llvm])
        return self.builder.bitcast(element, kind.as_pointer())


def find_offset(cls: type, field: str) -> int:
    """Return a field's offset in bytes, in the C struct of a NamedTuple class."""
    fields: Any = to_dtype(cls).fields
    return fields[field][1]


def divide_up(count: Any, divisor: Any) -> Any:
    """Divide and round up. Either operand may be a `Value`."""
    return (count + divisor - 1) // divisor


@cache
def specialize(generator: Callable[..., None], *options: int | str | None) -> Any:
    """Return the kernel whose code `generator(code, *options)` emits."""
    # Numba's cache knows a function by its closure, so the closure holds nothing but a string.
    recipe = repr((generator.__module__, generator.__name__, options))

    def run(address: Any, chunk: int, chunks: int, scratch: int) -> None:
        _generate(recipe, address, chunk, chunks, scratch)

    run.__qualname__ = "_".join(map(str, [generator.__module__.rpartition(".")[2], *options]))
    return kernel(run, no_cpython_wrapper=True)


@intrinsic(prefer_literal=True)
def _generate(_: Any, recipe: Any, address: Any, chunk: Any, chunks: Any, scratch: Any) -> Lowering:
    module, name, options = literal_eval(recipe.literal_value)

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        getattr(import_module(module), name)(Code(builder, arguments[1:]), *options)

    return types.void(recipe, address, chunk, chunks, scratch), emit
