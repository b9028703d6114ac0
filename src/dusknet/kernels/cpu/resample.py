"""Max pooling, upsampling and copying of buffers of floats or bytes, in one kernel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch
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
from dusknet.kernels.cpu.int8 import BYTES
from dusknet.kernels.cpu.jobs import Buffer, find_address, to_dtype
from dusknet.kernels.cpu.threads import Calls, count_parts

_VECTORS = 4  # This many vectors of channels are pooled together, to share the loops' cost.


class PoolJob(NamedTuple):
    input: Buffer
    output: Buffer
    images: int
    channels: int
    height: int
    width: int
    input_height: int
    input_width: int
    size: int
    row_stride: int
    column_stride: int
    pad: int  # The padding above and to the left.
    repeats: int = 1


POOL_JOB = to_dtype(PoolJob)


def resample(
    x: Tensor, y: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int
) -> Launch:
    """Prepare a kernel that max-pools, then upsamples by `repeats`. `padding` counts both sides.

    Bytes are moved as words of four channels, so their channels must be a multiple of four.
    """
    images, channels, *sides = y.shape
    words = channels * y.itemsize // 4
    sizes = images, words, *sides, *x.shape[2:], size, *stride, padding // 2, repeats
    job = PoolJob(Buffer.of(x), Buffer.of(y), *sizes)
    parts = count_parts(y.nbytes // 4 * (size**2 + 4), job.images * job.height)
    return Launch("Numba", Calls.of(specialize(emit, y.dtype == torch.uint8), job, parts))


def emit(code: Code, is_bytes: bool) -> None:
    job = code.read_job(PoolJob)
    kind, lowest, take_max = (INTS, 0, _max_bytes) if is_bytes else (FLOATS, -np.inf, _max_floats)
    for line in code.loop(*code.share(job.images * job.height)):
        image, row = divmod(line, job.height)
        top = row // job.repeats * job.row_stride - job.pad
        for column in code.loop(0, job.width // job.repeats):
            left = column * job.column_stride - job.pad
            for start, vectors in code.cover(divide_up(job.channels, WIDTH), (_VECTORS, 1)):
                channels = [(start + vector) * WIDTH for vector in range(vectors)]
                maxima = [Variable(code.convert(lowest, kind)) for _ in channels]
                for i in code.loop(top.max(0), job.input_height.min(top + job.size)):
                    for j in code.loop(left.max(0), job.input_width.min(left + job.size)):
                        source = find_address(job.input, image, i, j)
                        for best, channel in zip(maxima, channels, strict=True):
                            best.value = take_max(code.load(kind, source, channel), best.value)
                for copy in code.loop(0, job.repeats):
                    target = find_address(job.output, image, row, column * job.repeats + copy)
                    for best, channel in zip(maxima, channels, strict=True):
                        code.store_first([(target, channel, best.value)], job.channels - channel)


def _max_floats(x: Value, best: Value) -> Value:
    # Only a NaN fails this comparison, and `max` keeps it from then on.
    return (x >= -np.inf).select(x.max(best), x)


def _max_bytes(x: Value, best: Value) -> Value:
    operands = (words.cast("bitcast", BYTES) for words in (x, best))
    return x.code.call(f"llvm.umax.v{BYTES.count}i8", BYTES, *operands).cast("bitcast", INTS)
