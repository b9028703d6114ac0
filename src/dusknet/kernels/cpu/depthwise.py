"""Depthwise convolution, in which each vector lane computes one channel.

A tile is a few adjacent pixels of one row. Their windows overlap, so each input is loaded once and
added to every sum that needs it. An int8 layer's bytes are multiplied as floats, which is as fast
as any integer instruction, and exact because a window's sum stays below 2 ** 24.
"""

from typing import Any

import numpy as np

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import (
    FLOATS,
    INTS,
    WIDTH,
    Code,
    Value,
    Variable,
    divide_up,
    specialize,
)
from dusknet.kernels.cpu.conv_job import Job, find_pixel
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.jobs import find_address
from dusknet.kernels.cpu.layer import (
    CACHE_LINE,
    INSTRUCTIONS,
    BoundConv,
    Prepared,
    split_into_blocks,
)
from dusknet.kernels.cpu.threads import count_parts

_TILES = 8, 2, 1  # A row is covered by tiles of these widths.
# From this many channels on, the rows that windows share would leave L1 cache. The kernel then
# makes a pass over its rows for each cache line of channels.
_MANY_CHANNELS = 192
_COST = 3  # Loads and stores make a product this many times as slow as in a matrix product.


def prepare(layer: BoundConv) -> Prepared:
    conv, writes_bits = layer.conv, layer.bits is not None
    is_dense = conv.stride[1] == 1 and layer.x.stride(3) == conv.count
    pixels = layer.count_pixels_per_vector() if is_dense else 1
    by_filter = np.tile(conv.weight.reshape(conv.count, -1).astype(np.float32), (pixels, 1))
    # Packed bits are written as whole words, so the filters are padded to those.
    by_filter = np.pad(by_filter, [(0, -len(by_filter) % WORD), (0, 0)])
    job = layer.make_job("depthwise", WORD, lambda: split_into_blocks(by_filter, WIDTH), pixels)
    window = conv.size, conv.stride[1] * pixels, conv.dilation
    kernel = specialize(emit, *window, layer.activation, writes_bits, conv.int8, layer.has_bytes)
    parts = count_parts(_COST * layer.products, job.images * job.height)
    return Prepared(INSTRUCTIONS, kernel, job, parts)


def emit(
    code: Code,
    size: int,
    stride: int,
    dilation: int,
    activation: str | None,
    writes_bits: bool,
    is_int8: bool,
    has_bytes: bool,
) -> None:
    """Emit the kernel. `stride` is the distance between adjacent windows, in input pixels."""
    job = code.read_job(Job)
    filters = divide_up(job.filters, WORD) * WORD if writes_bits else job.filters
    per_word = 4 if is_int8 else 1
    span = (filters < per_word * _MANY_CHANNELS).select(filters, per_word * CACHE_LINE)
    for start in code.loop(0, filters, span):
        for line in code.loop(*code.share(job.images * job.height)):
            image, row = divmod(line, job.height)
            for left, width in code.cover(job.width, _TILES):
                corner = find_address(job.windows, image, row, left)
                pixels = [find_pixel(job, image, row, left + i) for i in range(width)]
                for first in code.loop(start, filters.min(start + span), WIDTH):
                    sums = _multiply(
                        code, job, corner, first, width, (size, stride, dilation), is_int8
                    )
                    emit_epilogue(
                        code, job, activation, first, pixels, sums, writes_bits, has_bytes
                    )


def _multiply(
    code: Code,
    job: Any,
    corner: Value,
    first: Value,
    width: int,
    window: tuple[int, int, int],
    is_int8: bool,
) -> list[Value]:
    """Return the sums of a tile of `width` pixels, for the vector of channels from `first` on."""
    size, stride, dilation = window
    sums = [Variable(code.convert(0, FLOATS)) for _ in range(width)]
    for i in code.loop(0, size):
        source = corner + 4 * i * job.row_step + (1 if is_int8 else 4) * first
        taps = job.weights + 4 * size * (size * first + i * WIDTH)
        weights = [code.load(FLOATS, taps, j * WIDTH) for j in range(size)]
        for column in range((width - 1) * stride + (size - 1) * dilation + 1):
            index = column * (job.windows.column // stride)
            if is_int8:
                x = int8.load_bytes(INTS, source, 4 * index).cast("sitofp", FLOATS)
            else:
                x = code.load(FLOATS, source, index)
            for j, weight in enumerate(weights):
                pixel, remainder = divmod(column - j * dilation, stride)
                if 0 <= pixel < width and not remainder:
                    sums[pixel].value += weight * x
    return [total.value for total in sums]
