"""int8 convolution on the matrix units (AMX) of Intel's Xeons.

An AMX register, or tile, holds up to 16 rows of 16 words. An input tile has a row for each pixel of
a segment, which is a part of one row of the output. The kernel multiplies a pair of segments by a
block of two tiles of 16 filters, in steps of up to 16 words that lie side by side in a window.
"""

import ctypes
import sys
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import INT, INTS, VOID, Code, Operand, Value, divide_up, specialize
from dusknet.kernels.cpu.conv_job import AmxParams, Job, find_pixel
from dusknet.kernels.cpu.epilogue import emit_epilogue
from dusknet.kernels.cpu.jobs import Buffer, find_address
from dusknet.kernels.cpu.layer import BoundConv, Prepared, copy_aligned, list_elements
from dusknet.kernels.cpu.threads import count_parts
from dusknet.kernels.cpu.vectors import FEATURES
from dusknet.kernels.specs import ConvSpec, pad_filters

_SIDE = 16  # A tile has at most this many rows, and this many words in a row.
_ROW_BYTES, _BLOCK = 4 * _SIDE, 2 * _SIDE
_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # These are the numbers of the tiles.
_MIN_WIDTH = 4  # Shorter segments leave most of a tile empty.
_SPEED_UP = 4  # A word of bytes is multiplied about this many times faster than by VNNI.
# All blocks are applied to a strip of segments before the next strip. The larger the weights are,
# the longer the strip is, so that they are fetched less often. Its input stays in L1 or L2 cache.
_MIN_STRIP_BYTES, _MAX_STRIP_BYTES = 16 << 10, 512 << 10
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # These are Linux's numbers.


class _Steps(NamedTuple):
    """The division of a window into steps. A run is a part of it that is contiguous in memory."""

    pixels_per_run: int
    words_per_pixel: int  # This includes any gap between a run's pixels, which gets zero weights.
    steps_per_run: int
    words_per_step: int


@cache
def is_available() -> bool:
    """Whether the CPU has AMX. Linux allows a process to use it only once the process has asked."""
    if sys.platform != "linux" or not {"+amx-int8", "+avx512bw"} <= FEATURES:
        return False
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


def is_faster(layer: BoundConv) -> bool:
    return layer.conv.int8 and layer.bits is None and layer.width >= _MIN_WIDTH and is_available()


def prepare(layer: BoundConv) -> Prepared:
    conv, x = layer.conv, Buffer.of(layer.x)
    steps, (_, pixels) = _divide_window(conv, x.column), _divide_evenly(layer.width)
    offsets = list_elements(
        [
            (conv.size, conv.dilation * x.row),
            (conv.size // steps.pixels_per_run, conv.dilation * x.column),
            (steps.steps_per_run, steps.words_per_step),
        ]
    )
    strip_bytes = min(max(conv.weight.size // 4, _MIN_STRIP_BYTES), _MAX_STRIP_BYTES)
    pair_bytes = 2 * pixels * conv.stride[0] * conv.stride[1] * conv.weight.shape[-1]
    config = layer.keep(_configure_tiles(pixels, steps.words_per_step))
    job = layer.make_job(f"amx {steps}", _BLOCK, lambda: _lay_out(conv, steps))._replace(
        taps=len(offsets),
        offsets=layer.keep(offsets),
        amx=AmxParams(config, pixels, steps.words_per_step, divide_up(strip_bytes, pair_bytes)),
    )
    parts = count_parts(layer.products // _SPEED_UP, job.images * job.height)
    return Prepared("AMX", specialize(emit, layer.activation), job, parts)


def _divide_evenly(count: int) -> tuple[int, int]:
    """Return the number and the size of the fewest equal parts that each fit a tile's side."""
    parts = divide_up(count, _SIDE)
    return parts, divide_up(count, parts)


def _divide_window(conv: ConvSpec, column_stride: int) -> _Steps:
    """Take each row of the window as one run if that needs fewer steps, or else each pixel."""
    words = divide_up(conv.weight.shape[-1], 4)
    by_pixel = _Steps(1, words, *_divide_evenly(words))
    by_row = _Steps(conv.size, column_stride, *_divide_evenly(conv.size * column_stride))
    is_shorter = by_row.steps_per_run < conv.size * by_pixel.steps_per_run
    return by_row if is_shorter and conv.dilation == 1 else by_pixel


def _lay_out(conv: ConvSpec, steps: _Steps) -> Tensor:
    """Arrange the weights as [block][step][tile][word][filter]."""
    words = int8.pack_weights(conv.weight).transpose(1, 2, 3, 0)
    words = np.pad(words, [(0, 0), (0, 0), (0, steps.words_per_pixel - words.shape[2]), (0, 0)])
    runs = words.reshape(-1, steps.pixels_per_run * steps.words_per_pixel, conv.count)
    padding = steps.steps_per_run * steps.words_per_step - runs.shape[1]
    runs = pad_filters(np.pad(runs, [(0, 0), (0, padding), (0, 0)]), _BLOCK)
    tiles = runs.reshape(-1, steps.words_per_step, runs.shape[2] // _BLOCK, 2, _SIDE)
    return copy_aligned(tiles.transpose(2, 0, 3, 1, 4))


def _configure_tiles(pixels: int, words: int) -> NDArray[np.uint8]:
    """Return the 64 bytes that give each tile's bytes per row, and then its number of rows."""
    config = np.zeros(64, np.uint8)
    config[0] = 1  # This selects the only palette, of eight tiles.
    config[16:32].view(np.uint16)[:] = [*[_ROW_BYTES] * 4, 4 * words, 4 * words, *[_ROW_BYTES] * 2]
    config[48:56] = [*[pixels] * 6, words, words]
    return config


def emit(code: Code, activation: str | None) -> None:
    job = code.read_job(Job)
    segments = job.images * job.height * divide_up(job.width, job.amx.segment_pixels)
    pairs, blocks = divide_up(segments, 2), divide_up(job.filters, _BLOCK)
    step = divide_up(pairs, divide_up(pairs, job.amx.strip_pairs))
    # Each thread takes a range of the (block, pair) combinations, counted in the loops' order.
    start, stop = code.share(pairs * blocks)
    _call(code, "ldtilecfg", job.amx.config.cast("inttoptr", cgutils.voidptr_t))
    for strip in code.loop(start // (step * blocks) * step, divide_up(stop, blocks), step):
        count = step.min(pairs - strip)
        for block in code.loop(0, blocks):
            done = strip * blocks + block * count
            for pair in code.loop(strip + (start - done).max(0), strip + count.min(stop - done)):
                _multiply(code, job, [2 * pair, (2 * pair + 1).min(segments - 1)], block)
                for segment in code.loop(2 * pair, segments.min(2 * pair + 2)):
                    _finish_segment(code, job, activation, segment, block)
    _call(code, "tilerelease")


def _locate(job: Any, segment: Value) -> tuple[Value, Value, Value, Value]:
    """Return a segment's image, row and first column, and the number of its repeated pixels.

    A row's last segment is moved left to end with the row, so it may repeat pixels of another.
    """
    pixels = job.amx.segment_pixels
    line, part = divmod(segment, divide_up(job.width, pixels))
    left = (part * pixels).min(job.width - pixels)
    return *divmod(line, job.height), left, part * pixels - left


def _multiply(code: Code, job: Any, segments: list[Value], block: Value) -> None:
    """Store the sums of two segments and one block in the scratch memory, as [pixel][filter]."""
    corners = [find_address(job.windows, *_locate(job, each)[:3]) for each in segments]
    tile_bytes, quarters = job.amx.step_words * _ROW_BYTES, [*product(range(2), repeat=2)]
    for i, j in quarters:
        _call(code, "tilezero", _SUMS[i][j])
    for step in code.loop(0, job.taps):
        offset = 4 * code.load(INT, job.offsets, step)
        weights = job.weights + (block * job.taps + step) * 2 * tile_bytes
        for i, j in quarters:  # Each tile is loaded just before its first product.
            if j == 0:
                _move(code, "tileloadd64", _INPUTS[i], corners[i] + offset, 4 * job.windows.column)
            if i == 0:
                _move(code, "tileloadd64", _WEIGHTS[j], weights + j * tile_bytes, _ROW_BYTES)
            _call(code, "tdpbusd", _SUMS[i][j], _INPUTS[i], _WEIGHTS[j])
    for i, j in quarters:
        target = code.scratch + (2 * _SIDE * i + j) * _ROW_BYTES
        _move(code, "tilestored64", _SUMS[i][j], target, 2 * _ROW_BYTES)


def _finish_segment(
    code: Code, job: Any, activation: str | None, segment: Value, block: Value
) -> None:
    """Apply the epilogue. It skips repeated pixels, whose residuals may be overwritten by now."""
    image, row, left, repeated = _locate(job, segment)
    sums = code.scratch + segment % 2 * _SIDE * 2 * _ROW_BYTES
    for first in code.loop(block * _BLOCK, job.filters.min((block + 1) * _BLOCK), _SIDE):
        for start, count in code.cover(job.amx.segment_pixels - repeated, (8, 2, 1)):
            columns = [repeated + start + i for i in range(count)]
            pixels = [find_pixel(job, image, row, left + each) for each in columns]
            totals = [code.load(INTS, sums, each * _BLOCK + first % _BLOCK) for each in columns]
            emit_epilogue(code, job, activation, first, pixels, totals, has_bytes=True)


def _move(code: Code, instruction: str, tile: int, address: Value, row_bytes: Operand) -> None:
    pointer = address.cast("inttoptr", cgutils.voidptr_t)
    _call(code, instruction, tile, pointer, code.convert(row_bytes, INT))


def _call(code: Code, instruction: str, *operands: int | Value) -> None:
    """Emit an AMX instruction. An operand that is a Python number names a tile."""
    values = (x if isinstance(x, Value) else code.convert(x, cgutils.int8_t) for x in operands)
    code.call(f"llvm.x86.{instruction}", VOID, *values)
