"""XNOR convolution for AVX2, which has no vector popcount, by looking the mismatches up in tables.

`vpshufb` looks 32 bytes up in a table of 16. Here each byte holds a nibble, or four weights, of one
filter. The table is chosen by the matching nibbles of two pixels, and holds the mismatches with one
pixel in its low nibbles and those with the other in its high nibbles. So one instruction does the
XOR and the popcount for 256 products.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np
from llvmlite import ir
from torch import Tensor

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu import strips
from dusknet.kernels.cpu.codegen import INT, INTS, WIDTH, Code, Value, Variable
from dusknet.kernels.cpu.conv_job import Job, Pixel
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.layer import BoundConv, split_into_blocks
from dusknet.kernels.cpu.vectors import FEATURES, HAS_AVX512
from dusknet.kernels.specs import ConvSpec

_MAX_WORDS = 2**16 // WORD - 1  # The counts of a window with more words would overflow 16 bits.
_PAIRS = 4  # A tile has this many pairs of pixels.
_ROWS = 2 * _PAIRS
_NIBBLES = WORD // 4
_GROUPS = range(3), range(3, 6), range(6, 8)  # A nibble can hold the sum of three lookups.
_WORDS_PER_ROUND = 255 // WORD  # A byte can hold the mismatches of this many words.

_INT8, _INT16, _INT32 = map(ir.IntType, (8, 16, 32))
_BYTES, _SHORTS = ir.VectorType(_INT8, WORD), ir.VectorType(_INT16, WORD // 2)
_COUNTS, _THRESHOLDS = ir.VectorType(_INT16, WORD), ir.VectorType(_INT32, WORD)
_TABLE, _OFFSETS = ir.VectorType(_INT8, 16), ir.VectorType(_INT16, _NIBBLES)


def is_suitable(taps: int) -> bool:
    """Whether to use this kernel on this CPU, for a window of this many words."""
    return "+avx2" in FEATURES and not HAS_AVX512 and taps <= _MAX_WORDS


def make_job(layer: BoundConv) -> Job:
    mismatches = np.array([[(x ^ w).bit_count() for w in range(16)] for x in range(16)], np.uint8)
    job = layer.make_job("xnor lookup", WORD, lambda: _lay_out(layer.conv))
    job = job._replace(lookup_tables=layer.keep(16 * mismatches[:, None] + mismatches))
    return layer.add_prefetches(job, np.empty(0, np.intp), (1, _ROWS, min(WORD, job.filters)))


def _lay_out(conv: ConvSpec) -> Tensor:
    """Arrange the weights as [block][nibble][filter], with a byte for each nibble."""
    packed = conv.pack_weights().view(np.uint8)
    return split_into_blocks(np.stack([packed & 15, packed >> 4], -1).reshape(conv.count, -1), WORD)


def emit(code: Code, writes_bits: bool, bits_only: bool) -> None:
    """Emit the kernel. `job.table` holds thresholds if `bits_only`, and otherwise base sums."""
    job = code.read_job(Job)
    strip = strips.Strips(code, job, _ROWS, WORD, writes_bits)
    counts = code.scratch + strips.SCRATCH_BYTES
    offsets, tile_bytes = counts + 2 * _ROWS * WORD, 2 * job.taps * _PAIRS * _NIBBLES
    for _ in strip.loop():
        for tile in code.loop(0, strip.tiles):
            _choose_tables(code, job, strip.find_windows(tile), offsets + tile * tile_bytes)
        for block, tile in strip.loop_over_tiles():
            _count_mismatches(code, job, block, offsets + tile * tile_bytes, counts)
            first = strip.first_pixel + tile * _ROWS
            entries = [
                _find_entries(code, job, (first + i).min(strip.pixels - 1), block)
                for i in range(_ROWS)
            ]
            if bits_only:
                _apply_thresholds(code, job, block, strip.find_outputs(tile), entries, counts)
                continue
            for lane in code.loop(0, WORD, WIDTH):
                sums, pixels = _compute_sums(code, entries, counts, lane), strip.find_outputs(tile)
                emit_epilogue(code, job, None, block * WORD + lane, pixels, sums, writes_bits)


def _choose_tables(code: Code, job: Any, windows: Sequence[Value], offsets: Value) -> None:
    """Store the offsets of a tile's lookup tables, in the order [word][pair of pixels][nibble]."""
    shifts = code.convert([*range(0, WORD, 4)], INTS)
    for tap in code.loop(0, job.taps):
        index = code.load(INT, job.offsets, tap)
        nibbles = [
            code.convert(code.load(_INT32, at, index), INTS) >> shifts & 15 for at in windows
        ]
        for pair in range(_PAIRS):
            tables = (nibbles[2 * pair] | nibbles[2 * pair + 1] << 4) * _TABLE.count
            code.store(offsets, (tap * _PAIRS + pair) * _NIBBLES, tables.cast("trunc", _OFFSETS))


def _count_mismatches(code: Code, job: Any, block: Value, offsets: Value, counts: Value) -> None:
    """Store the mismatches of a tile and a block at `counts`, as 16-bit [pixel][filter]."""
    weights = job.weights + block * job.taps * (_NIBBLES * WORD)

    def look_up(tap: Value, pair: int, nibble: int) -> Value:
        offset = code.load(_INT16, offsets, (tap * _PAIRS + pair) * _NIBBLES + nibble)
        table = code.load(_TABLE, job.lookup_tables + offset.cast("zext", INT))
        indices = code.load(_BYTES, weights, (tap * _NIBBLES + nibble) * WORD)
        return code.call("llvm.x86.avx2.pshuf.b", _BYTES, table.repeat(2), indices)

    for row in range(_ROWS):
        code.store(counts, row * WORD, code.convert(0, _COUNTS))
    for start in code.loop(0, job.taps, _WORDS_PER_ROUND):
        sums = [[Variable(code.convert(0, _BYTES)) for _ in range(2)] for _ in range(_PAIRS)]
        for tap in code.loop(start, job.taps.min(start + _WORDS_PER_ROUND)):
            for group, (pair, (low, high)) in product(_GROUPS, enumerate(sums)):
                both = reduce(add, (look_up(tap, pair, nibble) for nibble in group))
                low.value += both
                high.value += _shift_right(both)
        for pair, (low, high) in enumerate(sums):
            for row, count in enumerate(_separate(low.value, high.value), 2 * pair):
                total = code.load(_COUNTS, counts, row * WORD) + count.cast("zext", _COUNTS)
                code.store(counts, row * WORD, total)


def _shift_right(x: Value) -> Value:
    """Shift by a nibble. AVX2 shifts only pairs of bytes, so bits cross into each even byte."""
    return (x.cast("bitcast", _SHORTS) >> 4).cast("bitcast", _BYTES)


def _separate(low: Value, high: Value) -> tuple[Value, Value]:
    """Return the two pixels' counts, from sums of bytes from which no nibble was masked off.

    With counts a and b, a byte of `low` is a + 16 * b. A byte of `high` is b, plus 16 times the
    next byte's a if it is an even byte. Modulo 256, those surplus terms depend only on the lowest
    four bits of b and of a, which `high` and `low` hold unchanged.
    """
    crossed = _shift_right(low) & low.code.convert([0xF0, 0] * (WORD // 2), _BYTES)
    return low - (high << 4), high - crossed


def _apply_thresholds(
    code: Code, job: Any, block: Value, pixels: list[Pixel], entries: list[Value], counts: Value
) -> None:
    unused = ((block + 1) * WORD - job.filters).max(0)
    valid = code.convert(-1, _INT32) >> unused.cast("trunc", _INT32)
    for row, (pixel, entry) in enumerate(zip(pixels, entries, strict=True)):
        mismatches = code.load(_COUNTS, counts, row * WORD).cast("zext", _THRESHOLDS)
        is_set = code.load(_THRESHOLDS, entry) >= mismatches
        code.store(pixel.bits, block, is_set.cast("bitcast", _INT32) & valid)


def _compute_sums(code: Code, entries: list[Value], counts: Value, lane: Value) -> list[Value]:
    """Return each pixel's dot products with the vector of filters from `lane` on."""
    narrow = ir.VectorType(_INT16, WIDTH)
    return [
        code.load(INTS, entry, lane)
        - 2 * code.load(narrow, counts, row * WORD + lane).cast("zext", INTS)
        for row, entry in enumerate(entries)
    ]


def _find_entries(code: Code, job: Any, pixel: Value, block: Value) -> Value:
    """Return the address of the entries of `job.table` for a pixel and a block of filters."""
    row = code.load(_INT32, job.table_rows, pixel).cast("sext", INT)
    return job.table + 4 * (row + block * WORD)
