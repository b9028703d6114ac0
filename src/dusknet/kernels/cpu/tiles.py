"""The register tile of a matrix product, which the direct and Winograd convolutions share.

A tile has a few rows, which are pixels, and one block of filters, which is a few vectors. Each
input value is broadcast and multiplied by the block's weights, and the sums stay in registers.
"""

from collections.abc import Callable, Sequence

from dusknet.kernels.cpu.codegen import FLOAT, FLOATS, REGISTERS, WIDTH, Code, Value, Variable

ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if REGISTERS == 32 else {1: 8, 2: 6, 3: 4}
"""The rows of a tile, for each number of vectors. More rows would run out of address registers."""


def choose_vectors(filters: int) -> int:
    """Return the number of vectors in a block, for the fewest multiplications and loads."""

    def estimate_cost(vectors: int) -> float:
        loads_per_product = 1 / vectors + 1 / ROWS[vectors]
        return -(-filters // (vectors * WIDTH)) * vectors * (1 + loads_per_product / 4)

    return min(ROWS, key=estimate_cost)


def emit_product(
    code: Code,
    rows: Sequence[Value],
    vectors: int,
    weights: Value,
    taps: Value,
    start_tap: Callable[[Value], Value],
) -> list[list[Value]]:
    """Multiply the inputs at the addresses `rows` by a block's weights. Return sums[vector][row].

    `start_tap` returns a tap's index in a row. It also prefetches a part of the weights that come
    next, because weights are rarely in cache when they are first needed.
    """
    sums = [[Variable(code.convert(0, FLOATS)) for _ in rows] for _ in range(vectors)]
    for tap in code.loop(0, taps):
        index = start_tap(tap)
        block = [code.load(FLOATS, weights, (tap * vectors + i) * WIDTH) for i in range(vectors)]
        for row, address in enumerate(rows):
            x = code.convert(code.load(FLOAT, address, index), FLOATS)
            for weight, by_row in zip(block, sums, strict=True):
                by_row[row].value += weight * x
    return [[total.value for total in by_row] for by_row in sums]
