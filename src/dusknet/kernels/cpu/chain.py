"""Running a chain of convolutions band by band, so that the buffers between them stay in cache.

The usual chain is a pointwise, a depthwise and a pointwise layer. Each chunk takes a range of the
last layer's rows and works down it in bands. An earlier layer writes only the rows that the band
needs, to a small buffer in the thread's scratch memory. Rows that two bands need are moved to the
top of that buffer, so rows are computed twice only where two chunks meet.
"""

from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch, allocate, round_up
from dusknet.kernels.cpu.chain_cost import MARGIN, ChainShape
from dusknet.kernels.cpu.codegen import (
    INT,
    WIDTH,
    Code,
    Value,
    Variable,
    divide_up,
    find_offset,
    specialize,
)
from dusknet.kernels.cpu.conv_job import JOB, Job
from dusknet.kernels.cpu.convolution import prepare
from dusknet.kernels.cpu.jobs import find_address, get_address, to_dtype
from dusknet.kernels.cpu.layer import BoundConv, Prepared
from dusknet.kernels.cpu.threads import KERNEL_SCRATCH_BYTES, SCRATCH_BYTES, Calls, count_parts
from dusknet.kernels.specs import ConvSpec


class _Stage(NamedTuple):
    job: Job
    kernel: int
    stride: int
    padding: int
    extent: int  # The height of a window.
    buffer: int  # The offset of the output's buffer in the scratch memory. The last stage has none.
    halo_bytes: int  # The width of the zeros at each end of that buffer's rows.


class _ChainJob(NamedTuple):
    stages: int
    band: int
    row_multiple: int  # Chunks start at multiples of this many rows.
    buffer_bytes: int


def convolve(conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor) -> Launch:
    """Prepare the chain that ends with `conv`.

    If even the lowest band would overrun the scratch memory, the layers run one after another.
    """
    shape = ChainShape(conv.chain, x.shape[2:])
    band = shape.choose_band()
    # The scratch memory holds copies of the jobs, the buffers, and the kernels' own scratch memory.
    job_bytes = round_up(len(conv.chain) * JOB.itemsize, MARGIN)
    offsets = [*accumulate(shape.measure_buffers(band), initial=job_bytes)]
    fits = offsets[-1] + KERNEL_SCRATCH_BYTES <= SCRATCH_BYTES
    # Meta tensors give only the strides of the buffers, whose addresses depend on the thread.
    device = torch.device("meta") if fits else x.device
    specs = [spec._replace(shape=(len(x), *spec.shape[1:])) for spec in shape.buffers]
    buffers = [spec.view(allocate(spec.numel, spec.dtype, device)) for spec in specs]
    earlier = zip(conv.earlier, [x, *buffers], buffers, strict=False)
    layers = [BoundConv(each, source, None, target, None) for each, source, target in earlier]
    layers.append(BoundConv(conv, buffers[-1], residual, out, None))
    prepared = [prepare(layer) for layer in layers]
    names = " and ".join(dict.fromkeys(each.name for each in prepared))
    constants = [constant for layer in layers for constant in layer.constants]
    if not fits:
        calls = reduce(add, (Calls.of(each.kernel, each.job, each.parts) for each in prepared))
        return Launch(f"Numba {names}", calls, [*buffers, *constants])

    halos = [*(4 * spec.halo * spec.padded_shape[3] for spec in shape.buffers), 0]
    records = [*map(_make_stage, layers, prepared, offsets, halos)]
    stages = torch.from_numpy(np.array(records, to_dtype(_Stage)).view(np.uint8))
    job = _ChainJob(stages.data_ptr(), band, shape.row_multiple, offsets[-1])
    products = sum(layer.products for layer in layers)
    parts = count_parts(products, len(x) * shape.count_chunks())
    calls = Calls.of(specialize(emit, len(layers)), job, parts)
    return Launch(f"Numba {names}, in bands", calls, [stages, *constants])


def _make_stage(layer: BoundConv, prepared: Prepared, buffer: int, halo_bytes: int) -> _Stage:
    conv, job = layer.conv, prepared.job
    if layer.out is not None and layer.out.is_meta:
        # Fill the channel padding too. Stale denormals there would slow a depthwise reader.
        job = job._replace(filters=min(round_up(job.filters, WIDTH), job.out.column))
    kernel = get_address(prepared.kernel)
    return _Stage(job, kernel, conv.stride[0], conv.padding, conv.extent, buffer, halo_bytes)


def emit(code: Code, length: int) -> None:
    chain = code.read_job(_ChainJob)
    records = [chain.stages + i * to_dtype(_Stage).itemsize for i in range(length)]
    stages = [code.read(_Stage, record) for record in records]
    jobs = [code.scratch + i * JOB.itemsize for i in range(length)]  # This thread's own copies.
    for job, record in zip(jobs, records, strict=True):
        code.move_bytes(job, record, JOB.itemsize)

    first, last = stages[0].job, stages[-1].job
    units = divide_up(last.height, chain.row_multiple)
    start, stop = code.share(first.images * units)
    for image in code.loop(start // units, divide_up(stop, units)):
        top = (start - image * units).max(0) * chain.row_multiple
        bottom = ((stop - image * units) * chain.row_multiple).min(last.height)
        buffers = [_RowBuffer(code, stage) for stage in stages[:-1]]
        for band in code.loop(top, bottom, chain.band):
            # From the last layer to the first, find the rows that each must compute.
            rows = [(band, bottom.min(band + chain.band))]
            for buffer, reader in zip(buffers[::-1], stages[:0:-1], strict=True):
                begin, end = (row * reader.stride - reader.padding for row in rows[0])
                rows.insert(0, buffer.scroll(begin, end - reader.stride + reader.extent))
            for i, (stage, (begin, end)) in enumerate(zip(stages, rows, strict=True)):
                fields = {"images": code.convert(1, INT), "height": end - begin}
                if i == 0:
                    fields["windows"] = find_address(first.windows, image, begin, 0)
                else:
                    fields["windows"] = buffers[i - 1].find(begin * stage.stride - stage.padding)
                if i < len(buffers):
                    fields["out"] = buffers[i].find(begin) + stage.halo_bytes
                else:  # Without a residual, its strides are zero, so its address stays zero.
                    fields["out"] = find_address(last.out, image, begin, 0)
                    fields["residual"] = find_address(last.residual, image, begin, 0)
                for name, value in fields.items():  # A `Buffer` starts with its address.
                    code.store(jobs[i] + find_offset(Job, name), 0, value)
                with code.when(begin < end):
                    code.run_kernel(stage.kernel, jobs[i], code.scratch + chain.buffer_bytes)


class _RowBuffer:
    """Holds consecutive rows of a stage's output, including any rows of padding among them."""

    def __init__(self, code: Code, stage: Any) -> None:
        self._code, self._stage, self._row_bytes = code, stage, 4 * stage.job.out.row
        self._begin, self._end = (Variable(code.convert(-(2**31), INT)) for _ in range(2))

    def find(self, row: Value) -> Value:
        return self._code.scratch + self._stage.buffer + (row - self._begin.value) * self._row_bytes

    def scroll(self, begin: Value, end: Value) -> tuple[Value, Value]:
        """Move down to these rows and zero their padding. Return the rows left to compute."""
        code, halo, height = self._code, self._stage.halo_bytes, self._stage.job.height
        kept, missing = self.find(begin), begin.max(self._end.value)
        self._begin.value, self._end.value = begin, end
        with code.when(begin < missing):
            code.move_bytes(self.find(begin), kept, (missing - begin) * self._row_bytes)
        with code.when(halo > 0):
            for row in code.loop(missing, end):
                is_padding = (row < 0) | (row >= height)
                code.zero_bytes(self.find(row), is_padding.select(self._row_bytes, halo))
                code.zero_bytes(self.find(row + 1) - halo, halo)
        return missing.max(0).min(height), end.max(0).min(height)
