"""Depthwise convolution, in which each vector lane computes one channel.

A tile is a few adjacent pixels of one row. Their windows overlap, so each input is loaded once and
added to every sum that needs it.
"""

import numpy as np

from dusknet.kernels.cpu.codegen import FLOATS, WIDTH, Code, Variable, divide_up, specialize
from dusknet.kernels.cpu.epilogue import Job, emit_epilogue, find_address, find_pixel
from dusknet.kernels.cpu.layer import INSTRUCTIONS, Layer, Prepared, split_into_blocks
from dusknet.kernels.cpu.threads import count_parts
from dusknet.kernels.cpu.vectors import LANES

_TILES = 8, 2, 1  # A row is covered by tiles of these widths.
_COST = 3  # Loads and stores make a product this many times as slow as in a matrix product.


def prepare(layer: Layer) -> Prepared:
    conv, writes_bits = layer.conv, layer.bits is not None
    is_dense = conv.stride[1] == 1 and layer.x.stride(3) == conv.count
    pixels = layer.count_pixels_per_vector() if is_dense else 1
    by_filter = np.tile(conv.weight.reshape(conv.count, -1), (pixels, 1))
    # Packed bits are written as whole words, so the filters are padded to those.
    by_filter = np.pad(by_filter, [(0, -len(by_filter) % LANES), (0, 0)])
    job = layer.make_job(LANES, lambda: split_into_blocks(by_filter, WIDTH), pixels)
    options = conv.size, conv.stride[1] * pixels, conv.dilation, layer.activation, writes_bits
    parts = count_parts(_COST * layer.products, job.images * job.height)
    return Prepared(INSTRUCTIONS, specialize(emit, *options), job, parts)


def emit(
    code: Code, size: int, stride: int, dilation: int, activation: str | None, writes_bits: bool
) -> None:
    """Emit the kernel. `stride` is the distance between adjacent windows, in input pixels."""
    job = code.read_job(Job)
    column_step = job.windows.column // stride
    filters = divide_up(job.filters, LANES) * LANES if writes_bits else job.filters
    for line in code.loop(*code.share(job.images * job.height)):
        image, row = divmod(line, job.height)
        for left, width in code.cover(job.width, _TILES):
            corner = find_address(job.windows, image, row, left)
            pixels = [find_pixel(job, image, row, left + i) for i in range(width)]
            for first in code.loop(0, filters, WIDTH):
                sums = [Variable(code.convert(0, FLOATS)) for _ in pixels]
                for i in code.loop(0, size):
                    source = corner + 4 * (i * job.row_step + first)
                    taps = job.weights + 4 * size * (size * first + i * WIDTH)
                    weights = [code.load(FLOATS, taps, j * WIDTH) for j in range(size)]
                    for column in range((width - 1) * stride + (size - 1) * dilation + 1):
                        x = code.load(FLOATS, source, column * column_step)
                        for j, weight in enumerate(weights):
                            pixel, remainder = divmod(column - j * dilation, stride)
                            if 0 <= pixel < width and not remainder:
                                sums[pixel].value += weight * x
                totals = [total.value for total in sums]
                emit_epilogue(code, job, activation, first, pixels, totals, writes_bits)
