"""Packing floats into one bit per channel, and max pooling of the packed bits."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray
from torch import Tensor

from dusknet.kernels.buffers import WORD, Launch
from dusknet.kernels.cpu.jobs import Buffer, get_chunk, helper, kernel, locate, to_dtype
from dusknet.kernels.cpu.resample import POOL_JOB, PoolJob
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.cpu.vectors import compare_ge, load, pointer, splat


class _PackJob(NamedTuple):
    input: Buffer
    bits: Buffer
    images: int
    channels: int
    height: int
    width: int


_PACK_JOB = to_dtype(_PackJob)


def pack_bits(x: Tensor, bits: Tensor) -> Launch:
    """Prepare a kernel that sets a bit wherever `x` is not negative. `x` may have any strides."""
    job = _PackJob(Buffer.of(x), Buffer.of(bits), *x.shape)
    return Launch("Numba", Calls.of(_pack, job, job.images * job.height))


def pool_bits(
    x: Tensor, pooled: Tensor, size: int, stride: tuple[int, int], padding: int
) -> Launch:
    """Prepare a max pool of packed bits. `padding` is the sum of the padding on both sides."""
    sizes = *pooled.shape, *x.shape[2:], size, *stride, padding // 2
    job = PoolJob(Buffer.of(x), Buffer.of(pooled), *sizes)
    return Launch("Numba", Calls.of(_pool, job, job.images * job.height))


@kernel
def _pack(address: Any, chunk: int, chunks: int, _: int) -> None:
    job: _PackJob = carray(address, 1, _PACK_JOB)[0]
    for line in get_chunk(job.images * job.height, chunk, chunks):
        _pack_line(job, line)


@helper
def _pack_line(job: _PackJob, line: int) -> None:
    image, row = divmod(line, job.height)
    floats, words = pointer(job.input.address, np.float32), pointer(job.bits.address, np.int32)
    for column in range(job.width):
        source, target = locate(job.input, image, row, column), locate(job.bits, image, row, column)
        for first in range(0, job.channels, WORD):
            if job.input.channel == 1 and first + WORD <= job.channels:
                word = compare_ge(load(floats, source + first), splat(np.float32(0)))
            else:
                word = 0
                for bit in range(min(WORD, job.channels - first)):
                    word |= (floats[source + (first + bit) * job.input.channel] >= 0) << bit
            words[target + first // WORD] = word


@kernel
def _pool(address: Any, chunk: int, chunks: int, _: int) -> None:
    job: PoolJob = carray(address, 1, POOL_JOB)[0]
    for line in get_chunk(job.images * job.height, chunk, chunks):
        _pool_line(job, line)


@helper
def _pool_line(job: PoolJob, line: int) -> None:
    """Pool one row. The maximum of packed bits is their OR. `job.channels` counts words."""
    image, row = divmod(line, job.height)
    top = row * job.row_stride - job.pad
    # The inner loop is over columns, because the large early layers have only one word per pixel.
    for word in range(job.channels):
        source = pointer(job.input.address + 4 * word, np.int32)
        row_start = locate(job.output, image, row, 0)
        target = pointer(job.output.address + 4 * (row_start + word), np.int32)
        for column in range(job.width):
            target[column * job.channels] = 0
        for i in range(max(top, 0), min(top + job.size, job.input_height)):
            for shift in range(-job.pad, job.size - job.pad):
                start = max(-(shift // job.column_stride), 0)
                stop = min(-((shift - job.input_width) // job.column_stride), job.width)
                for column in range(start, stop):
                    j = column * job.column_stride + shift
                    target[column * job.channels] |= source[locate(job.input, image, i, j)]
