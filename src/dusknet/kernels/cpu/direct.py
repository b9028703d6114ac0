"""Direct float convolution, of any size, stride, dilation and number of groups.

The output is cut into strips of consecutive pixels, which may span rows and images. One block of
filters is applied to every tile of a strip before the next block, so its weights stay in cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import WORD
from dusknet.kernels.cpu import first_layer
from dusknet.kernels.cpu.codegen import INT, WIDTH, Code, Value, divide_up, specialize
from dusknet.kernels.cpu.conv_job import Job, Pixel, emit_prefetches
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.jobs import find_address
from dusknet.kernels.cpu.layer import INSTRUCTIONS, BoundConv, Offsets, Prepared, split_into_blocks
from dusknet.kernels.cpu.threads import count_parts
from dusknet.kernels.cpu.tiles import ROWS, choose_vectors, emit_product
from dusknet.kernels.specs import ConvSpec

_STRIP = 144  # The most pixels in a strip.
_PREFETCH_DISTANCE = 9000  # Pixels are prefetched this many vector multiplications ahead.
_ADDRESSES = ir.VectorType(INT, 8)
_TABLE_BYTES = 8 * (_STRIP + _ADDRESSES.count)


def prepare(layer: BoundConv) -> Prepared:
    conv, writes_bits = layer.conv, layer.bits is not None
    pixels = layer.count_pixels_per_vector() if conv.groups == conv.dilation == 1 else 1
    vectors = WORD // WIDTH if writes_bits else choose_vectors(conv.count // conv.groups)
    block, rows = vectors * WIDTH, _count_rows(vectors)
    starts, depth = _find_channels(conv, block)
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
    return Prepared(
        INSTRUCTIONS, specialize(emit, vectors, layer.activation, writes_bits), job, parts
    )


def _count_rows(vectors: int) -> int:
    return ROWS.get(vectors, 2)  # Only a word of packed bits makes a block wider than those listed.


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
    weights: NDArray[Any] = conv.weight
    count, size, _, channels = weights.shape
    starts, depth = _find_channels(conv, block)
    if depth > channels:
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


def emit(code: Code, vectors: int, activation: str | None, writes_bits: bool) -> None:
    """Emit the kernel. If it writes packed bits, a block must be one word of them."""
    job, rows = code.read_job(Job), _count_rows(vectors)
    pixels = job.images * job.height * job.width
    tiles, blocks = divide_up(pixels, rows), divide_up(job.filters, vectors * WIDTH)
    strip_tiles = divide_up(tiles, divide_up(tiles, _STRIP // rows))
    tables = {
        name: code.scratch + i * _TABLE_BYTES for i, name in enumerate(["windows", *Pixel._fields])
    }
    used = {name: table for name, table in tables.items() if writes_bits or name != "bits"}
    # The chunks share out the pairs of a block and a tile, in the order of these loops.
    start, stop = code.share(tiles * blocks)
    first_strip = start // (strip_tiles * blocks) * strip_tiles
    for strip in code.loop(first_strip, divide_up(stop, blocks), strip_tiles):
        count = strip_tiles.min(tiles - strip)
        _list_addresses(code, job, used, strip * rows, pixels.min((strip + count) * rows))
        for block in code.loop(0, blocks):
            done, first = strip * blocks + block * count, block * vectors * WIDTH
            for tile in code.loop((start - done).max(0), count.min(stop - done)):
                indices = [tile * rows + row for row in range(rows)]
                for name, lines in ("residual", job.residual_lines), ("out", job.out_lines):
                    emit_prefetches(
                        code, lines, code.load(INT, tables[name], indices[0]) + 4 * first
                    )
                windows = [code.load(INT, tables["windows"], i) for i in indices]
                sums = _multiply(code, job, windows, vectors, block, tile, count)
                for vector, totals in enumerate(sums):
                    outputs = [
                        Pixel(*(code.load(INT, tables[name], i) for name in Pixel._fields))
                        for i in indices
                    ]
                    lane = first + vector * WIDTH
                    emit_epilogue(code, job, activation, lane, outputs, totals, writes_bits)


def _multiply(
    code: Code,
    job: Any,
    windows: list[Value],
    vectors: int,
    block: Value,
    tile: Value,
    tiles: Value,
) -> list[list[Value]]:
    """Apply a block of filters to the windows of `tile`, which is one of a strip's `tiles`."""
    channel, tap_bytes = code.load(INT, job.starts, block), 4 * vectors * WIDTH
    rows = [window + 4 * channel for window in windows]
    with code.when((block < 1) | (channel > 0)):  # Other blocks find their inputs in cache.
        emit_prefetches(code, job.window_lines, rows[0])
    weights, step = job.weights + block * job.taps * tap_bytes, divide_up(tap_bytes, tiles)
    # Each tile prefetches its share of the next block's weights.
    upcoming = weights + job.taps * (tap_bytes + tile * step)

    def start_tap(tap: Value) -> Value:
        code.prefetch(upcoming + tap * step)
        return code.load(INT, job.offsets, tap)

    return emit_product(code, rows, vectors, weights, job.taps, start_tap)


def _list_addresses(
    code: Code, job: Any, tables: dict[str, Value], start: Value, stop: Value
) -> None:
    """Fill each buffer's table with the addresses of the output pixels from `start` to `stop`."""
    lanes = code.convert([*range(_ADDRESSES.count)], _ADDRESSES)
    for line in code.loop(start // job.width, divide_up(stop, job.width)):
        (image, row), left = divmod(line, job.height), line * job.width
        for pixel in code.loop(start.max(left), stop.min(left + job.width), _ADDRESSES.count):
            for name, table in tables.items():
                buffer = getattr(job, name)
                address = find_address(buffer, image, row, pixel - left)
                code.store(table, pixel - start, lanes * (4 * buffer.column) + address)
    for table in tables.values():  # An incomplete tile computes its last pixel several times.
        last = code.load(INT, table, stop - start - 1)
        code.store(table, stop - start, code.convert(last, _ADDRESSES))
