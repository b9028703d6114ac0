"""XNOR convolution of packed bits. Each tile of the output covers a few pixels and 32 filters.

Each input word is broadcast to a vector and XORed with the matching word of 32 filters. A tile's
mismatch counts stay in registers until the epilogue, and a pixel's 32 output bits form one word.
"""

from typing import Any

import numpy as np
from numba import carray

from dusknet.kernels.buffers import WORD, count_words
from dusknet.kernels.cpu import xnor_lookup
from dusknet.kernels.cpu.codegen import specialize
from dusknet.kernels.cpu.conv_job import JOB, Job
from dusknet.kernels.cpu.jobs import get_chunk, helper, inlined, kernel
from dusknet.kernels.cpu.layer import INSTRUCTIONS, BoundConv, Prepared, split_into_blocks
from dusknet.kernels.cpu.threads import count_parts
from dusknet.kernels.cpu.vectors import (
    HAS_POPCOUNT,
    alloca,
    compare_ge,
    count_bits,
    load,
    maximum,
    pointer,
    prefetch,
    splat,
    store_first,
    to_floats,
)
from dusknet.kernels.cpu.xnor_strips import TILE, Strip, count_strips, fill_strip, view_strip
from dusknet.kernels.specs import pad_filters
from dusknet.kernels.xnor_tables import tabulate_base_sums, tabulate_max_mismatches

_SPEED_UP = 8  # A product of bits takes about this many times less time than one of floats.


def prepare(layer: BoundConv) -> Prepared:
    conv, bits_only = layer.conv, layer.out is None and layer.residual is None
    tabulate = tabulate_max_mismatches if bits_only else tabulate_base_sums
    table_rows, table = tabulate(conv, *layer.x.shape[2:])
    table = pad_filters(table, WORD)
    taps = layer.list_taps(conv.size, count_words(conv.weight.shape[-1]))
    if xnor_lookup.is_suitable(len(taps)):
        name, job = f"{INSTRUCTIONS} lookup", xnor_lookup.make_job(layer)
        function = specialize(xnor_lookup.emit, layer.bits is not None, bits_only)
    else:
        name, function = f"{INSTRUCTIONS} VPOPCNTDQ" if HAS_POPCOUNT else INSTRUCTIONS, convolve
        job = layer.make_job("xnor", WORD, lambda: split_into_blocks(conv.pack_weights(), WORD))
    if conv.bits_affine is not None:
        by_word = pad_filters(conv.bits_affine, WORD).reshape(2, -1, WORD).swapaxes(0, 1)
        job = job._replace(bits_affine=layer.keep(by_word))
    job = job._replace(
        taps=len(taps),
        offsets=layer.keep(taps),
        table=layer.keep(table),
        table_rows=layer.keep(np.tile(table_rows * table.shape[1], job.images)),
    )
    lines = job.images * job.height * count_words(job.filters)
    return Prepared(name, function, job, count_parts(layer.products // _SPEED_UP, lines))


@kernel
def convolve(address: Any, chunk: int, chunks: int, scratch: int) -> None:
    job: Job = carray(address, 1, JOB)[0]
    strip, count = view_strip(scratch), 0
    groups = -(-job.filters // WORD)
    for item in get_chunk(count_strips(job) * groups, chunk, chunks):
        if item % groups == 0 or count == 0:
            count = fill_strip(job, strip, item // groups)
        _convolve_strip(job, strip, count, item % groups)


@helper
def _convolve_strip(job: Job, strip: Strip, count: int, group: int) -> None:
    offsets, zeros = pointer(job.offsets, np.intp), splat(np.int32(0))
    weights = pointer(job.weights + 4 * WORD * job.taps * group, np.int32)
    table = pointer(job.table + 4 * WORD * group, np.int32)
    table_rows = pointer(job.table_rows, np.int32)
    ones, twos = alloca(TILE, zeros), alloca(TILE, zeros)
    counts, mismatches = alloca(TILE, zeros), alloca(TILE, zeros)
    # Without a vector popcount instruction, counting bits is slow. So a carry-save adder combines
    # the taps in pairs, which halves the number of popcounts.
    pairs = 0 if HAS_POPCOUNT else job.taps // 2

    def compare(pixel: int, tap: int) -> Any:
        word = pointer(strip.windows[pixel], np.int32)[offsets[tap]]
        return splat(word) ^ load(weights, WORD * tap)

    for start in range(0, count, TILE):
        if job.residual.address:
            for pixel in range(start, min(start + TILE, count)):
                at = strip.residual[pixel] + WORD * group
                prefetch(pointer(job.residual.address, np.float32), at)
                prefetch(pointer(job.residual.address, np.float32), at + WORD // 2)
        for pixel in range(TILE):
            ones[pixel] = twos[pixel] = zeros
        for pair in range(pairs):
            for pixel in range(TILE):
                first = compare(start + pixel, 2 * pair)
                second = compare(start + pixel, 2 * pair + 1)
                either = ones[pixel] ^ first
                twos[pixel] = twos[pixel] + count_bits(ones[pixel] & first | either & second)
                ones[pixel] = either ^ second
        for pixel in range(TILE):
            counts[pixel] = twos[pixel] + twos[pixel] + count_bits(ones[pixel])
        for tap in range(2 * pairs, job.taps):
            for pixel in range(TILE):
                counts[pixel] = counts[pixel] + count_bits(compare(start + pixel, tap))
        # Read from a copy, because a run-time index would force `counts` out of registers.
        for pixel in range(TILE):
            mismatches[pixel] = counts[pixel]

        for i in range(start, min(start + TILE, count)):
            entries, mismatch = load(table, table_rows[strip.indices[i]]), mismatches[i - start]
            if job.out.address or job.residual.address:
                sums = to_floats(entries - mismatch - mismatch)
                _apply_epilogue(job, strip.residual[i], strip.out[i], strip.bits[i], group, sums)
            else:
                _store_bits(job, strip.bits[i], group, compare_ge(entries, mismatch))


@inlined
def _apply_epilogue(job: Job, residual: int, out: int, bits: int, group: int, sums: Any) -> None:
    """Activate and store one pixel's sums. `residual`, `out` and `bits` are its buffer offsets."""
    first = WORD * group
    z = sums * load(pointer(job.scale, np.float32), first)
    z = z + load(pointer(job.bias, np.float32), first)
    y = maximum(z, z * splat(job.slope))
    if job.residual.address:
        y = y + load(pointer(job.residual.address, np.float32), residual + first)
    if job.out.address:
        store_first(pointer(job.out.address, np.float32), out + first, y, job.filters - first)
    if job.bits_affine:
        affine = pointer(job.bits_affine, np.float32)
        y = y * load(affine, 2 * first) + load(affine, 2 * first + WORD)
    if job.bits.address:
        _store_bits(job, bits, group, compare_ge(y, splat(np.float32(0))))


@inlined
def _store_bits(job: Job, bits: int, group: int, word: int) -> None:
    valid = min(job.filters - WORD * group, WORD)
    pointer(job.bits.address, np.int32)[bits + group] = word & ((1 << valid) - 1)
