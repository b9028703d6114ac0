"""3x3 convolution by Winograd's minimal filtering, with output tiles of 4x4 pixels.

Each input tile is transformed into points. For each block of tiles and each block of filters, one
small matrix product is then computed per point. A second transform turns a tile's results into its
output. An int8 layer's points are 16-bit integers, and a word holds two channels of them.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from dusknet.kernels.buffers import round_up
from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import FLOATS, INTS, WIDTH, Code, Value, divide_up, specialize
from dusknet.kernels.cpu.conv_job import Job, Pixel, emit_prefetches, find_pixel
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.jobs import Buffer, find_address
from dusknet.kernels.cpu.layer import INSTRUCTIONS, BoundConv, Prepared, list_elements
from dusknet.kernels.cpu.threads import KERNEL_SCRATCH_BYTES
from dusknet.kernels.cpu.tiles import ROWS, Operands, choose_vectors, emit_product
from dusknet.kernels.cpu.winograd_transforms import (
    BY_STRIDE,
    MATRICES,
    SIDE,
    divide_exactly,
    is_exact,
    transform_weights,
)
from dusknet.kernels.specs import ConvSpec

CACHED_WEIGHT_BYTES = 600 << 10  # Weights up to this size stay in L2 cache while they are reused.
_MIN_CHANNELS = 32  # With fewer channels or filters, the transforms cost more than they save.
_MAX_CHANNELS = 1024
# The method quadruples the weights' memory, so it is skipped if words * filters exceeds this.
_MAX_PRODUCT = 512**2
_OUTPUT_TILE_BYTES = 4 * SIDE**2 * WIDTH  # The scratch memory starts with one tile of outputs.
_SMALL_BLOCK = 12  # The tiles in a block if the weights stay in cache, so that the points do too.
# With so few tiles, the weights' memory sets the speed. Narrow blocks prefetch them more evenly.
_FEW_TILES = 16
_SKEW = 16  # This many floats of padding keep consecutive tiles out of the same cache sets.


def is_faster(conv: ConvSpec, height: int, width: int) -> bool:
    """Whether this method beats direct convolution, for a layer with this size of output."""
    channels, stride = conv.weight.shape[-1], conv.stride[0]
    return (
        (conv.size, conv.dilation, conv.groups) == (3, 1, 1)
        and conv.stride in ((1, 1), (2, 2))
        and min(channels, conv.count) >= _MIN_CHANNELS
        and channels <= _MAX_CHANNELS
        and _count_words(conv) * conv.count <= _MAX_PRODUCT
        and min(height, width) >= BY_STRIDE[stride].min_side
        # Direct int8 convolution multiplies bytes, at a higher rate than 16-bit points. That makes
        # it as fast with stride 2. With VNNI its rate is higher still, and this method is untimed.
        and (not conv.int8 or (stride == 1 and not int8.HAS_VNNI and is_exact(conv)))
    )


def prepare(layer: BoundConv) -> Prepared:
    conv, x, words = layer.conv, Buffer.of(layer.x), _count_words(layer.conv)
    operands: Operands = "shorts" if conv.int8 else "floats"
    stride, vectors = conv.stride[0], choose_vectors(conv.count, operands)
    algorithm, fits_in_cache = BY_STRIDE[stride], count_weight_bytes(conv) <= CACHED_WEIGHT_BYTES
    if not fits_in_cache and _count_tiles(1, layer.height, layer.width) <= _FEW_TILES:
        vectors = min(vectors, 2)
    block = vectors * WIDTH
    tile_bytes = 4 * (algorithm.span**2 * (round_up(words, WIDTH) + block) + 2 * _SKEW)
    wanted = _SMALL_BLOCK if fits_in_cache else algorithm.large_block
    rows = ROWS[operands][vectors]
    most = (KERNEL_SCRATCH_BYTES - _OUTPUT_TILE_BYTES) // tile_bytes
    block_tiles = rows * min(divide_up(wanted, rows), most // rows)
    job = layer.make_job("winograd", block, lambda: transform_weights(conv, block))
    job = job._replace(taps=words, block_tiles=block_tiles)
    # A tile's first columns are left out of its prefetches, because the previous tile reads them.
    depth = divide_up(layer.x.shape[1] * layer.x.itemsize, 4)
    inputs = list_elements([(algorithm.span, x.row), (SIDE * stride, x.column), (depth, 1)])
    inputs += (algorithm.span - SIDE * stride) * x.column
    job = layer.add_prefetches(job, inputs, (SIDE, SIDE, block))
    parts = divide_up(_count_tiles(job.images, job.height, job.width), block_tiles)
    kernel = specialize(emit, stride, vectors, layer.activation, operands, layer.has_bytes)
    return Prepared(f"Winograd {INSTRUCTIONS}", kernel, job, parts)


def count_weight_bytes(conv: ConvSpec) -> int:
    return 4 * MATRICES**2 * _count_words(conv) * conv.count


def _count_words(conv: ConvSpec) -> int:
    """Return the number of words that hold the channels of one point."""
    return divide_up(conv.weight.shape[-1], 2 if conv.int8 else 1)


def _count_tiles(images: Any, height: Any, width: Any) -> Any:
    return images * divide_up(height, SIDE) * divide_up(width, SIDE)


class _TileArray(NamedTuple):
    """An array in scratch memory, as [tile][point][channel or filter]."""

    address: Value
    points: int
    depth: Any
    operands: Operands  # The type of the operands of the kernel's matrix products.

    def find(self, tile: Any, point: Any = 0) -> Value:
        return self.address + 4 * (tile * (self.points * self.depth + _SKEW) + point * self.depth)


def emit(
    code: Code,
    stride: int,
    vectors: int,
    activation: str | None,
    operands: Operands,
    has_bytes: bool,
) -> None:
    """Emit the kernel. `job.taps` is the number of words that hold a point's channels."""
    job = code.read_job(Job)
    points, tiles = BY_STRIDE[stride].span ** 2, _count_tiles(job.images, job.height, job.width)
    sums = _TileArray(code.scratch + _OUTPUT_TILE_BYTES, points, vectors * WIDTH, operands)
    depth = divide_up(job.taps, WIDTH) * WIDTH
    inputs = _TileArray(sums.find(job.block_tiles), points, depth, operands)
    filter_blocks, blocks = divide_up(job.filters, sums.depth), divide_up(tiles, job.block_tiles)
    # Give each chunk whole blocks of tiles if there are enough. Chunks that share a block take
    # different filters, but each of them transforms the block's input.
    multiple = (2 * blocks > code.chunks).select(code.chunks, divide_up(code.chunks, filter_blocks))
    rows = ROWS[operands][vectors]
    groups = divide_up(tiles, rows)  # A group of tiles fills the registers.
    blocks = groups.min(divide_up(blocks, multiple) * multiple)

    finish = partial(emit_epilogue, code, job, activation, has_bytes=has_bytes)
    start, stop = code.share(blocks * filter_blocks)
    for block in code.loop(start // filter_blocks, divide_up(stop, filter_blocks)):
        first = groups * block // blocks * rows
        count = tiles.min(groups * (block + 1) // blocks * rows) - first
        for tile in code.loop(0, count):
            _transform_input(code, job, stride, first + tile, inputs, tile)
        done = block * filter_blocks
        for filters in code.loop((start - done).max(0), filter_blocks.min(stop - done)):
            for point in code.loop(0, points):
                _prefetch_pixels(code, job, first, count, filters, sums, point)
                _multiply(code, job, stride, filters, inputs, sums, count, point)
            for tile in code.loop(0, count):
                _transform_output(code, job, stride, finish, first + tile, filters, sums, tile)


def _locate_tile(job: Any, tile: Value) -> tuple[Value, Value, Value]:
    line, column = divmod(tile, divide_up(job.width, SIDE))
    image, row = divmod(line, divide_up(job.height, SIDE))
    return image, SIDE * row, SIDE * column


def _transform_input(
    code: Code, job: Any, stride: int, tile: Value, inputs: _TileArray, slot: Value
) -> None:
    """Transform one input tile. Pixels that no output needs are clamped to the last needed."""
    algorithm, (image, top, left) = BY_STRIDE[stride], _locate_tile(job, tile)
    span, corner = algorithm.span, find_address(job.windows, image, top, left)
    last_row, last_column = (
        (side - 1) * stride + 2 for side in (job.height - top, job.width - left)
    )
    column_step = job.windows.column // stride
    phases, start = [], 0  # Each phase has its pixels, its first point and its transform.
    for phase, transform in enumerate(algorithm.transform_phases):
        phases.append((range(phase, span, stride), start, transform))
        start += len(phases[-1][0])

    def load(pixel: Value, word: Value) -> Value:
        if inputs.operands == "shorts":
            return int8.load_bytes(int8.SHORTS, pixel, 2 * word)
        return code.load(FLOATS, pixel, word)

    for word in code.loop(0, job.taps, WIDTH):
        for (rows, top_point, down), (columns, left_point, across) in product(phases, repeat=2):
            offsets = [last_column.min(j) * column_step for j in columns]
            sources = [corner + 4 * last_row.min(i) * job.row_step for i in rows]
            halfway = [across([load(at + 4 * j, word) for j in offsets]) for at in sources]
            for j, line in enumerate(zip(*halfway, strict=True), left_point):
                for i, point in enumerate(down(line), top_point):
                    code.store(inputs.find(slot, span * i + j) + 4 * word, 0, point)


def _prefetch_pixels(
    code: Code, job: Any, first: Value, count: Value, filters: Value, sums: _TileArray, point: Value
) -> None:
    """Prefetch a point's share of this block's outputs, and of the next block's inputs.

    The transforms would otherwise wait for memory, which is idle during the multiplications.
    """
    points, start, stop = sums.points, point * count, (point + 1) * count
    for tile in code.loop(start // points, divide_up(stop, points)):
        share = (start - tile * points).max(0), (stop - tile * points).min(points), points
        pixel = find_pixel(job, *_locate_tile(job, first + tile))
        for lines, address in (job.residual_lines, pixel.residual), (job.out_lines, pixel.out):
            emit_prefetches(code, lines, address + filters * sums.depth * lines.itemsize, *share)
        with code.when((filters + 1) * sums.depth >= job.filters):
            corner = find_address(job.windows, *_locate_tile(job, first + count + tile))
            emit_prefetches(code, job.window_lines, corner, *share)


def _multiply(
    code: Code,
    job: Any,
    stride: int,
    filters: Value,
    inputs: _TileArray,
    sums: _TileArray,
    count: Value,
    point: Value,
) -> None:
    """Multiply one point of `count` tiles by its matrix of weights, for one block of filters."""
    span, vectors = BY_STRIDE[stride].span, sums.depth // WIDTH
    tap_bytes, most = 4 * sums.depth, ROWS[sums.operands][vectors]
    step = divide_up(tap_bytes, divide_up(count, most))
    i, j = (index.min(MATRICES - 1) for index in divmod(point, span))
    weights = job.weights + ((filters * MATRICES + i) * MATRICES + j) * job.taps * tap_bytes

    def start_tap(group: Value, tap: Value) -> Value:
        """Prefetch this group of tiles' share of the next matrix."""
        for line in range(0, tap_bytes // 2, 64):
            code.prefetch(weights + job.taps * (tap_bytes + group * step) + tap * step + line)
        return tap

    for start, size in code.cover(count, sorted({most, 4, 2}, reverse=True)):
        rows = [inputs.find((start + row).min(count - 1), point) for row in range(size)]
        start_own_tap = partial(start_tap, divide_up(start, most))
        products = emit_product(
            code, rows, vectors, weights, job.taps, start_own_tap, sums.operands
        )
        for vector, by_tile in enumerate(products):
            for row, total in enumerate(by_tile):
                code.store(sums.find(start + row, point), vector * WIDTH, total)


def _transform_output(
    code: Code,
    job: Any,
    stride: int,
    finish: Callable[[Value, list[Pixel], list[Value]], None],
    tile: Value,
    filters: Value,
    sums: _TileArray,
    slot: Value,
) -> None:
    algorithm, (image, top, left) = BY_STRIDE[stride], _locate_tile(job, tile)
    span, transform = algorithm.span, algorithm.transform_output
    is_int8 = sums.operands == "shorts"
    kind = INTS if is_int8 else FLOATS
    for lane in code.loop(0, (job.filters - filters * sums.depth).min(sums.depth), WIDTH):
        halfway = [
            transform([code.load(kind, sums.find(slot, span * i + j), lane) for j in range(span)])
            for i in range(span)
        ]
        # The tile goes through memory, so that one loop can apply the epilogue to its rows.
        for j, column in enumerate(zip(*halfway, strict=True)):
            for i, total in enumerate(transform(column)):
                result = divide_exactly(total) if is_int8 else total
                code.store(code.scratch, (SIDE * i + j) * WIDTH, result)
        for y in code.loop(0, (job.height - top).min(SIDE)):
            row = [code.load(kind, code.scratch, (SIDE * y + j) * WIDTH) for j in range(SIDE)]
            # A tile may pass the right edge. Its columns beyond the edge are stored at the last
            # valid column. Storing from right to left makes the valid result overwrite them.
            columns = [(left + j).min(job.width - 1) for j in reversed(range(SIDE))]
            pixels = [find_pixel(job, image, top + y, column) for column in columns]
            finish(filters * sums.depth + lane, pixels, row[::-1])
