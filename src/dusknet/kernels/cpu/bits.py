"""Making and pooling maps of signs."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray
from torch import Tensor

from dusknet.kernels.buffers import WORD, Launch
from dusknet.kernels.cpu.jobs import Map, helper, kernel, place, record_type, share_of
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.cpu.vectors import at_least, load, pointer, splat


class _Packing(NamedTuple):
    floats: Map
    signs: Map
    images: int
    channels: int
    height: int
    width: int


class _Pooling(NamedTuple):
    input: Map
    output: Map
    images: int
    words: int
    height: int
    width: int
    input_height: int
    input_width: int
    side: int
    row_stride: int
    column_stride: int
    before: int


_PACKING, _POOLING = record_type(_Packing), record_type(_Pooling)


def pack_bits(x: Tensor, signs: Tensor) -> Launch:
    """`x` may have any strides."""
    return Launch(
        "Numba",
        Calls.of(_pack, _Packing(Map.of(x), Map.of(signs), *x.shape), x[:, 0, :, 0].numel()),
    )


def pool_bits(
    x: Tensor, pooled: Tensor, size: int, stride: tuple[int, int], padding: int
) -> Launch:
    """`padding` is the total of both sides."""
    numbers = *pooled.shape, *x.shape[2:], size, *stride, padding // 2
    return Launch(
        "Numba",
        Calls.of(_pool, _Pooling(Map.of(x), Map.of(pooled), *numbers), pooled[:, 0, :, 0].numel()),
    )


@kernel
def _pack(address: Any, share: int, shares: int, _: int) -> None:
    job: _Packing = carray(address, 1, _PACKING)[0]
    for line in share_of(job.images * job.height, share, shares):
        _pack_line(job, line)


@helper
def _pack_line(job: _Packing, line: int) -> None:
    image, row = divmod(line, job.height)
    floats, words = pointer(job.floats.origin, np.float32), pointer(job.signs.origin, np.int32)
    for column in range(job.width):
        source, target = place(job.floats, image, row, column), place(job.signs, image, row, column)
        for first in range(0, job.channels, WORD):
            if job.floats.channel == 1 and first + WORD <= job.channels:
                word = at_least(load(floats, source + first), splat(np.float32(0)))
            else:
                word = 0
                for bit in range(min(WORD, job.channels - first)):
                    word |= (floats[source + (first + bit) * job.floats.channel] >= 0) << bit
            words[target + first // WORD] = word


@kernel
def _pool(address: Any, share: int, shares: int, _: int) -> None:
    job: _Pooling = carray(address, 1, _POOLING)[0]
    for line in share_of(job.images * job.height, share, shares):
        _pool_line(job, line)


@helper
def _pool_line(job: _Pooling, line: int) -> None:
    """The largest of some values is not negative if any of them is not."""
    image, row = divmod(line, job.height)
    top = row * job.row_stride - job.before
    # Columns are innermost, because the widest maps have one word to a pixel.
    for word in range(job.words):
        source = pointer(job.input.origin + 4 * word, np.int32)
        target = pointer(
            job.output.origin + 4 * (place(job.output, image, row, 0) + word), np.int32
        )
        for column in range(job.width):
            target[column * job.words] = 0
        for i in range(max(top, 0), min(top + job.side, job.input_height)):
            for shift in range(-job.before, job.side - job.before):
                start = max(-(shift // job.column_stride), 0)
                stop = min(-((shift - job.input_width) // job.column_stride), job.width)
                for column in range(start, stop):
                    j = column * job.column_stride + shift
                    target[column * job.words] |= source[place(job.input, image, i, j)]
