"""Max pooling, upsampling and copying maps of floats."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cpu.epilogue import every
from dusknet.kernels.cpu.jobs import Map, kernel, place, record_type, share_of
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.cpu.vectors import LANES, load, maximum, pointer, store_first


class _Job(NamedTuple):
    input: Map
    output: Map
    images: int
    channels: int
    height: int
    width: int
    input_height: int
    input_width: int
    side: int
    row_stride: int
    column_stride: int
    before: int
    repeats: int


_JOB = record_type(_Job)


def resample(
    x: Tensor, y: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int
) -> Launch:
    numbers = *y.shape, *x.shape[2:], size, *stride, padding // 2, repeats
    return Launch(
        "Numba", Calls.of(_resample, _Job(Map.of(x), Map.of(y), *numbers), y[:, 0, :, 0].numel())
    )


@kernel
def _resample(address: Any, share: int, shares: int, _: int) -> None:
    job: _Job = carray(address, 1, _JOB)[0]
    source, target = pointer(job.input.origin, np.float32), pointer(job.output.origin, np.float32)
    for line in share_of(job.images * job.height, share, shares):
        image, row = divmod(line, job.height)
        top = row // job.repeats * job.row_stride - job.before
        for column in range(job.width):
            left = column // job.repeats * job.column_stride - job.before
            for channel in range(0, job.channels, LANES):
                best = every(-np.inf)
                for i in range(max(top, 0), min(top + job.side, job.input_height)):
                    for j in range(max(left, 0), min(left + job.side, job.input_width)):
                        best = maximum(best, load(source, place(job.input, image, i, j) + channel))
                at = place(job.output, image, row, column) + channel
                store_first(target, at, best, job.channels - channel)
