"""Max pooling, upsampling and copying of float buffers, in one kernel."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cpu.epilogue import full
from dusknet.kernels.cpu.jobs import Buffer, get_chunk, kernel, locate, to_dtype
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.cpu.vectors import LANES, load, maximum, pointer, store_first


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
    """Prepare a kernel that max-pools, then upsamples by `repeats`. `padding` counts both sides."""
    sizes = *y.shape, *x.shape[2:], size, *stride, padding // 2, repeats
    job = PoolJob(Buffer.of(x), Buffer.of(y), *sizes)
    return Launch("Numba", Calls.of(_resample, job, job.images * job.height))


@kernel
def _resample(address: Any, chunk: int, chunks: int, _: int) -> None:
    job: PoolJob = carray(address, 1, POOL_JOB)[0]
    source, target = pointer(job.input.address, np.float32), pointer(job.output.address, np.float32)
    for line in get_chunk(job.images * job.height, chunk, chunks):
        image, row = divmod(line, job.height)
        top = row // job.repeats * job.row_stride - job.pad
        for column in range(job.width):
            left = column // job.repeats * job.column_stride - job.pad
            for channel in range(0, job.channels, LANES):
                best = full(-np.inf)
                for i in range(max(top, 0), min(top + job.size, job.input_height)):
                    for j in range(max(left, 0), min(left + job.size, job.input_width)):
                        best = maximum(best, load(source, locate(job.input, image, i, j) + channel))
                at = locate(job.output, image, row, column) + channel
                store_first(target, at, best, job.channels - channel)
