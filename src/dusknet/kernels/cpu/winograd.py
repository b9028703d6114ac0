"""3x3 convolution by Winograd's minimal filtering, with output tiles of 4x4 pixels.

Each input tile is transformed into points. For each block of tiles and each block of filters, one
small matrix product is then computed per point. A second transform turns a tile's results into its
output. With stride 1, that takes 36 multiplications where direct convolution takes 144. With stride
2, each axis is split into its even and its odd pixels, and a tile takes 81.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import allocate, round_up
from dusknet.kernels.cpu.codegen import FLOATS, WIDTH, Code, Value, divide_up, specialize
from dusknet.kernels.cpu.conv_job import Job, emit_prefetches, find_pixel
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.jobs import find_address
from dusknet.kernels.cpu.layer import INSTRUCTIONS, BoundConv, Prepared, list_elements
from dusknet.kernels.cpu.threads import KERNEL_SCRATCH_BYTES
from dusknet.kernels.cpu.tiles import ROWS, choose_vectors, emit_product
from dusknet.kernels.specs import ConvSpec, pad_filters

SIDE = 4
CACHED_WEIGHT_BYTES = 600 << 10  # Weights up to this size stay in L2 cache while they are reused.
_MIN_CHANNELS = 32  # With fewer channels or filters, the transforms cost more than they save.
_MAX_CHANNELS = 1024
# The method quadruples the weights' memory, so it is skipped if channels * filters exceeds this.
_MAX_PRODUCT = 512**2
_OUTPUT_TILE_BYTES = 4 * SIDE**2 * WIDTH  # The scratch memory starts with one tile of outputs.
_SMALL_BLOCK = 12  # The tiles in a block if the weights stay in cache, so that the points do too.
# With so few tiles, the weights' memory sets the speed. Narrow blocks prefetch them more evenly.
_FEW_TILES = 16
_SKEW = 16  # This many floats of padding keep consecutive tiles out of the same cache sets.
_MATRICES = 6  # Along one axis, the points use this many different sums of the three weights.

Line = Sequence[Value]


class _Algorithm(NamedTuple):
    """Minimal filtering along one axis. It has as many points as inputs."""

    # There is one input transform for each phase, which is every stride-th pixel.
    transform_phases: Sequence[Callable[[Line], Line]]
    transform_output: Callable[[Line], Line]
    from_taps: NDArray[Any]  # The filter transform. Any further points reuse its last row.
    span: int
    min_side: int  # On a smaller output, direct convolution is faster.
    large_block: int  # The tiles in a block if the weights must be read again for every block.


def _transform_dense_input(d: Line) -> Line:
    """F(4, 3), at the interpolation points 0, 1, -1, 2, -2 and infinity."""
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    middle = even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd
    return far_even - 4 * (d[2] - d[0]), *middle, d[5] - d[3] - 4 * far_odd


def _transform_dense_output(m: Line) -> Line:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m[5]


def _transform_even_input(d: Line) -> Line:
    """F(4, 2), at 0, 1, -1, 2 and infinity. Odd pixels meet one tap, and need no transform."""
    far, near = d[3] - d[1], d[3] - d[2]
    middle = near - 2 * d[1], near - 2 * (d[2] - d[1]), far
    return far - 2 * (d[2] - d[0]), *middle, d[4] - d[2] - 2 * far


def _transform_strided_output(m: Line) -> Line:
    even, odd = m[1] + m[2], m[1] - m[2]
    of_even = m[0] + even + m[3], odd + 2 * m[3], even + 4 * m[3], odd + 8 * m[3] + m[4]
    return [first + second for first, second in zip(of_even, m[5:], strict=True)]


_DENSE_TAPS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
_STRIDED_TAPS = np.array([[3, 0, 0], [-3, 0, -3], [-1, 0, 1], [1, 0, 2], [0, 0, 6], [0, 6, 0]])
_BY_STRIDE = {
    1: _Algorithm(
        transform_phases=[_transform_dense_input],
        transform_output=_transform_dense_output,
        from_taps=_DENSE_TAPS / 24,
        span=6,
        min_side=7,
        large_block=30,
    ),
    2: _Algorithm(
        transform_phases=[_transform_even_input, list],
        transform_output=_transform_strided_output,
        from_taps=_STRIDED_TAPS / 6,
        span=9,
        min_side=24,
        large_block=18,
    ),
}


def is_faster(conv: ConvSpec, height: int, width: int) -> bool:
    """Whether this method beats direct convolution, for a float layer with this size of output."""
    channels, stride = conv.weight.shape[-1], conv.stride[0]
    return (
        (conv.size, conv.dilation, conv.groups) == (3, 1, 1)
        and conv.stride in ((1, 1), (2, 2))
        and min(channels, conv.count) >= _MIN_CHANNELS
        and channels <= min(_MAX_CHANNELS, _MAX_PRODUCT // conv.count)
        and min(height, width) >= _BY_STRIDE[stride].min_side
    )


def prepare(layer: BoundConv) -> Prepared:
    conv, (_, channels, *_), (_, _, row, column) = layer.conv, layer.x.shape, layer.x.stride()
    stride, vectors = conv.stride[0], choose_vectors(conv.count)
    algorithm, fits_in_cache = _BY_STRIDE[stride], count_weight_bytes(conv) <= CACHED_WEIGHT_BYTES
    if not fits_in_cache and _count_tiles(1, layer.height, layer.width) <= _FEW_TILES:
        vectors = min(vectors, 2)
    block = vectors * WIDTH
    tile_bytes = 4 * (algorithm.span**2 * (round_up(channels, WIDTH) + block) + 2 * _SKEW)
    wanted = _SMALL_BLOCK if fits_in_cache else algorithm.large_block
    rows = ROWS[vectors]
    most = (KERNEL_SCRATCH_BYTES - _OUTPUT_TILE_BYTES) // tile_bytes
    block_tiles = rows * min(divide_up(wanted, rows), most // rows)
    job = layer.make_job("winograd", block, lambda: _transform_weights(conv.weight, stride, block))
    job = job._replace(taps=channels, block_tiles=block_tiles)
    # A tile's first columns are left out of its prefetches, because the previous tile reads them.
    inputs = list_elements([(algorithm.span, row), (SIDE * stride, column), (channels, 1)])
    inputs += (algorithm.span - SIDE * stride) * column
    job = layer.add_prefetches(job, inputs, (SIDE, SIDE, block))
    parts = divide_up(_count_tiles(job.images, job.height, job.width), block_tiles)
    kernel = specialize(emit, stride, vectors, layer.activation)
    return Prepared(f"Winograd {INSTRUCTIONS}", kernel, job, parts)


def count_weight_bytes(conv: ConvSpec) -> int:
    return conv.weight.nbytes * _MATRICES**2 // conv.size**2


def _count_tiles(images: Any, height: Any, width: Any) -> Any:
    return images * divide_up(height, SIDE) * divide_up(width, SIDE)


def _transform_weights(weight: NDArray[Any], stride: int, block: int) -> Tensor:
    """Transform weights of shape (filters, 3, 3, channels) to [block][matrix][channel][filter]."""
    channels, from_taps = weight.shape[-1], _BY_STRIDE[stride].from_taps
    padded = pad_filters(weight.transpose(1, 2, 3, 0), block)
    by_block = torch.from_numpy(padded).view(9, channels, -1, block)
    both_axes = torch.from_numpy(np.kron(from_taps, from_taps)).float()
    matrices = allocate(4 * by_block.numel(), torch.float32, by_block.device)
    outputs = matrices.view(-1, _MATRICES**2, channels * block)
    for taps, out in zip(by_block.unbind(2), outputs, strict=True):
        torch.mm(both_axes, taps.flatten(1), out=out)
    return matrices


class _TileArray(NamedTuple):
    """An array in scratch memory, as [tile][point][channel or filter]."""

    address: Value
    points: int
    depth: Any

    def find(self, tile: Any, point: Any = 0) -> Value:
        return self.address + 4 * (tile * (self.points * self.depth + _SKEW) + point * self.depth)


def emit(code: Code, stride: int, vectors: int, activation: str | None) -> None:
    """Emit the kernel. `job.taps` is the number of channels."""
    job = code.read_job(Job)
    points, tiles = _BY_STRIDE[stride].span ** 2, _count_tiles(job.images, job.height, job.width)
    sums = _TileArray(code.scratch + _OUTPUT_TILE_BYTES, points, vectors * WIDTH)
    inputs = _TileArray(sums.find(job.block_tiles), points, divide_up(job.taps, WIDTH) * WIDTH)
    filter_blocks, blocks = divide_up(job.filters, sums.depth), divide_up(tiles, job.block_tiles)
    # Give each chunk whole blocks of tiles if there are enough. Chunks that share a block take
    # different filters, but each of them transforms the block's input.
    multiple = (2 * blocks > code.chunks).select(code.chunks, divide_up(code.chunks, filter_blocks))
    rows = ROWS[vectors]
    groups = divide_up(tiles, rows)  # A group of tiles fills the registers.
    blocks = groups.min(divide_up(blocks, multiple) * multiple)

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
                _transform_output(code, job, stride, activation, first + tile, filters, sums, tile)


def _locate_tile(job: Any, tile: Value) -> tuple[Value, Value, Value]:
    line, column = divmod(tile, divide_up(job.width, SIDE))
    image, row = divmod(line, divide_up(job.height, SIDE))
    return image, SIDE * row, SIDE * column


def _transform_input(
    code: Code, job: Any, stride: int, tile: Value, inputs: _TileArray, slot: Value
) -> None:
    """Transform one input tile. Pixels that no output needs are clamped to the last needed."""
    algorithm, (image, top, left) = _BY_STRIDE[stride], _locate_tile(job, tile)
    span, corner = algorithm.span, find_address(job.windows, image, top, left)
    last_row, last_column = (
        (side - 1) * stride + 2 for side in (job.height - top, job.width - left)
    )
    column_step = job.windows.column // stride
    phases, start = [], 0  # Each phase has its pixels, its first point and its transform.
    for phase, transform in enumerate(algorithm.transform_phases):
        phases.append((range(phase, span, stride), start, transform))
        start += len(phases[-1][0])
    for channel in code.loop(0, job.taps, WIDTH):
        for (rows, top_point, down), (columns, left_point, across) in product(phases, repeat=2):
            offsets = [last_column.min(j) * column_step for j in columns]
            sources = [corner + 4 * (last_row.min(i) * job.row_step + channel) for i in rows]
            halfway = [across([code.load(FLOATS, at, j) for j in offsets]) for at in sources]
            for j, line in enumerate(zip(*halfway, strict=True), left_point):
                for i, point in enumerate(down(line), top_point):
                    code.store(inputs.find(slot, span * i + j), channel, point)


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
        emit_prefetches(code, job.residual_lines, pixel.residual + 4 * filters * sums.depth, *share)
        emit_prefetches(code, job.out_lines, pixel.out + 4 * filters * sums.depth, *share)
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
    span, vectors = _BY_STRIDE[stride].span, sums.depth // WIDTH
    tap_bytes, most = 4 * sums.depth, ROWS[vectors]
    step = divide_up(tap_bytes, divide_up(count, most))
    i, j = (index.min(_MATRICES - 1) for index in divmod(point, span))
    weights = job.weights + ((filters * _MATRICES + i) * _MATRICES + j) * job.taps * tap_bytes

    def start_tap(group: Value, tap: Value) -> Value:
        """Prefetch this group of tiles' share of the next matrix."""
        for line in range(0, tap_bytes // 2, 64):
            code.prefetch(weights + job.taps * (tap_bytes + group * step) + tap * step + line)
        return tap

    for start, size in code.cover(count, sorted({most, 4, 2}, reverse=True)):
        rows = [inputs.find((start + row).min(count - 1), point) for row in range(size)]
        start_own_tap = partial(start_tap, divide_up(start, most))
        products = emit_product(code, rows, vectors, weights, job.taps, start_own_tap)
        for vector, by_tile in enumerate(products):
            for row, total in enumerate(by_tile):
                code.store(sums.find(start + row, point), vector * WIDTH, total)


def _transform_output(
    code: Code,
    job: Any,
    stride: int,
    activation: str | None,
    tile: Value,
    filters: Value,
    sums: _TileArray,
    slot: Value,
) -> None:
    algorithm, (image, top, left) = _BY_STRIDE[stride], _locate_tile(job, tile)
    span, transform = algorithm.span, algorithm.transform_output
    for lane in code.loop(0, (job.filters - filters * sums.depth).min(sums.depth), WIDTH):
        halfway = [
            transform([code.load(FLOATS, sums.find(slot, span * i + j), lane) for j in range(span)])
            for i in range(span)
        ]
        # The tile goes through memory, so that one loop can apply the epilogue to its rows.
        for j, column in enumerate(zip(*halfway, strict=True)):
            for i, total in enumerate(transform(column)):
                code.store(code.scratch, (SIDE * i + j) * WIDTH, total)
        for y in code.loop(0, (job.height - top).min(SIDE)):
            row = [code.load(FLOATS, code.scratch, (SIDE * y + j) * WIDTH) for j in range(SIDE)]
            # A tile may pass the right edge. Its columns beyond the edge are stored at the last
            # valid column. Storing from right to left makes the valid result overwrite them.
            columns = [(left + j).min(job.width - 1) for j in reversed(range(SIDE))]
            pixels = [find_pixel(job, image, top + y, column) for column in columns]
            first = filters * sums.depth + lane
            emit_epilogue(code, job, activation, first, pixels, row[::-1])
