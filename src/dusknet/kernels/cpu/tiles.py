"""The register tile of a matrix product, which the direct and Winograd convolutions share.

A tile has a few rows, which are pixels, and one block of filters, which is a few vectors. Each
input word is broadcast and multiplied by the block's weights, and the sums stay in registers.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import FLOATS, INTS, REGISTERS, WIDTH, Code, Value, Variable

Operands = Literal["floats", "shorts", "bytes"]
"""What a 32-bit word of the input holds: one float, two 16-bit integers or four bytes."""

_MOST_ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if REGISTERS == 32 else {1: 8, 2: 6, 3: 4}
ROWS: dict[Operands, dict[int, int]] = {
    "floats": _MOST_ROWS,
    "shorts": _MOST_ROWS,
    "bytes": _MOST_ROWS,
}
"""The rows of a tile, for each number of vectors. More rows would run out of address registers."""
if REGISTERS == 16 and not int8.HAS_VNNI:  # Integer products then need registers of their own.
    ROWS |= {"shorts": {1: 8, 2: 6}, "bytes": {1: 8, 2: 5, 3: 3}}

_MULTIPLY_ADD: dict[Operands, Callable[[Value, Value, Value], Value]] = {
    "floats": lambda total, x, weight: total + weight * x,
    "shorts": int8.add_short_products,
    "bytes": int8.add_byte_products,
}


def choose_vectors(filters: int, operands: Operands) -> int:
    """Return the number of vectors in a block, for the fewest multiplications and loads."""

    def estimate_cost(vectors: int) -> float:
        loads_per_product = 1 / vectors + 1 / ROWS[operands][vectors]
        return -(-filters // (vectors * WIDTH)) * vectors * (1 + loads_per_product / 4)

    return min(ROWS[operands], key=estimate_cost)


def emit_product(
    code: Code,
    rows: Sequence[Value],
    vectors: int,
    weights: Value,
    taps: Value,
    start_tap: Callable[[Value], Value],
    operands: Operands,
) -> list[list[Value]]:
    """Multiply the inputs at the addresses `rows` by a block's weights. Return sums[vector][row].

    `start_tap` returns a tap's index in a row. It also prefetches a part of the weights that come
    next, because weights are rarely in cache when they are first needed.
    """
    kind, multiply_add = FLOATS if operands == "floats" else INTS, _MULTIPLY_ADD[operands]
    sums = [[Variable(code.convert(0, kind)) for _ in rows] for _ in range(vectors)]
    for tap in code.loop(0, taps):
        index = start_tap(tap)
        block = [code.load(kind, weights, (tap * vectors + i) * WIDTH) for i in range(vectors)]
        for row, address in enumerate(rows):
            x = code.convert(code.load(kind.element, address, index), kind)
            for weight, by_row in zip(block, sums, strict=True):
                by_row[row].value = multiply_add(by_row[row].value, x, weight)
    return [[total.value for total in by_row] for by_row in sums]
