"""Direct float or int8 convolution, of any size, stride and dilation.

Only a float convolution may have groups.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu import first_layer, int8
from dusknet.kernels.cpu.codegen import INT, WIDTH, Code, Value, divide_up, specialize
from dusknet.kernels.cpu.conv_job import Job, emit_prefetches
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.layer import INSTRUCTIONS, BoundConv, Offsets, Prepared, split_into_blocks
from dusknet.kernels.cpu.strips import Strips
from dusknet.kernels.cpu.threads import count_parts
from dusknet.kernels.cpu.tiles import (
    ROWS,
    Operands,
    choose_vectors,
    emit_product,
)
from dusknet.kernels.specs import ConvSpec

_PREFETCH_DISTANCE = 9000  # Pixels are prefetched this many vector multiplications ahead.


def prepare(layer: BoundConv) -> Prepared:
    conv, writes_bits = layer.conv, layer.bits is not None
    pixels = layer.count_pixels_per_vector() if conv.groups == conv.dilation == 1 else 1
    operands: Operands = "bytes" if conv.int8 else "floats"
    vectors = WORD // WIDTH if writes_bits else choose_vectors(conv.count // conv.groups, operands)
    block, rows = vectors * WIDTH, _count_rows(vectors, operands)
    starts, depth = _find_channels(conv, block)
    depth = divide_up(depth, 4) if conv.int8 else depth
    taps = layer.list_taps(conv.size + (pixels - 1) * conv.stride[1], depth)
    job = layer.make_job("direct", block, lambda: _lay_out(conv, block, pixels), pixels)._replace(
        taps=len(taps), offsets=layer.keep(taps), starts=layer.keep(starts * layer.x.stride(1))
    )
    parts = count_parts(layer.products, job.images * job.height * job.width)
    if conv.groups == 1 and not layer.activation and first_layer.supports(job):
        return Prepared(INSTRUCTIONS, first_layer.convolve, job, parts)

    distance = rows * divide_up(_PREFETCH_DISTANCE, rows * vectors * job.taps)
    # With a stride, going right past the end of a row would not lead to the next row's windows.
    ahead = (0, distance) if conv.stride[0] == 1 else (divide_up(distance, job.width), 0)
    inputs = np.add.outer(job.windows.column * np.arange(rows), taps)
    job = layer.add_prefetches(job, inputs, (1, rows, min(block, job.filters)), ahead)
    kernel = specialize(emit, vectors, layer.activation, writes_bits, operands, layer.has_bytes)
    name = f"{INSTRUCTIONS} VNNI" if conv.int8 and int8.HAS_VNNI else INSTRUCTIONS
    return Prepared(name, kernel, job, parts)


def _count_rows(vectors: int, operands: Operands) -> int:
    # Only a word of packed bits makes a block wider than those listed.
    return ROWS[operands].get(vectors, 2)


def _find_channels(conv: ConvSpec, block: int) -> tuple[Offsets, int]:
    """Return the first input channel of each block of filters, and how many channels each reads."""
    per_group, channels = conv.count // conv.groups, conv.weight.shape[-1]
    firsts = np.arange(0, conv.count, block, dtype=np.intp)
    lasts = np.minimum(firsts + block, conv.count) - 1
    groups = int(np.max(lasts // per_group - firsts // per_group)) + 1
    return channels * np.minimum(firsts // per_group, conv.groups - groups), channels * groups


def _lay_out(conv: ConvSpec, block: int, pixels: int) -> Tensor:
    """Arrange the weights so that all the filters of a block can read one window.

    That window spans the filters' groups, and the `pixels` adjacent pixels of a vector. Each filter
    has zeros for the parts that are not its own.
    """
    weights: NDArray[Any] = int8.pack_weights(conv.weight) if conv.int8 else conv.weight
    count, size, _, channels = weights.shape
    starts, depth = _find_channels(conv, block)
    if conv.groups > 1 and depth > channels:
        filters = np.arange(count)
        places = filters // (count // conv.groups) - starts[filters // block] // channels
        weights = np.zeros((count, size, size, depth // channels, channels), np.float32)
        weights[filters, :, :, places] = conv.weight
    if pixels > 1:
        margins = conv.stride[1] * np.array(
            [(pixel, pixels - 1 - pixel) for pixel in range(pixels)]
        )
        weights = np.stack([np.pad(weights, [(0, 0), (0, 0), each, (0, 0)]) for each in margins])
    return split_into_blocks(weights.reshape(pixels * count, -1), block)


def emit(
    code: Code,
    vectors: int,
    activation: str | None,
    writes_bits: bool,
    operands: Operands,
    has_bytes: bool,
) -> None:
    """Emit the kernel. If it writes packed bits, a block must be one word of them."""
    job = code.read_job(Job)
    strip = Strips(code, job, _count_rows(vectors, operands), vectors * WIDTH, writes_bits)
    for _ in strip.loop():
        for block, tile in strip.loop_over_tiles():
            windows = strip.find_windows(tile)
            sums = _multiply(code, job, windows, vectors, block, tile, strip.tiles, operands)
            for vector, totals in enumerate(sums):
                first, pixels = (block * vectors + vector) * WIDTH, strip.find_outputs(tile)
                emit_epilogue(code, job, activation, first, pixels, totals, writes_bits, has_bytes)


def _multiply(
    code: Code,
    job: Any,
    windows: list[Value],
    vectors: int,
    block: Value,
    tile: Value,
    tiles: Value,
    operands: Operands,
) -> list[list[Value]]:
    """Apply a block of filters to the windows of `tile`, which is one of a strip's `tiles`."""
    channel = code.load(INT, job.starts, block)
    tap_bytes = 4 * vectors * WIDTH
    rows = [window + 4 * channel for window in windows]
    with code.when((block < 1) | (channel > 0)):  # Other blocks find their inputs in cache.
        emit_prefetches(code, job.window_lines, rows[0])
    weights, step = job.weights + block * job.taps * tap_bytes, divide_up(tap_bytes, tiles)
    # Each tile prefetches its share of the next block's weights.
    upcoming = weights + job.taps * (tap_bytes + tile * step)

    def start_tap(tap: Value) -> Value:
        code.prefetch(upcoming + tap * step)
        return code.load(INT, job.offsets, tap)

    return emit_product(code, rows, vectors, weights, job.taps, start_tap, operands)
