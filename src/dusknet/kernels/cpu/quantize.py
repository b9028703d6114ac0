"""Quantising floats to bytes, where no convolution's epilogue can."""

from typing import Any, NamedTuple

from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cpu import int8
from dusknet.kernels.cpu.codegen import FLOATS, INTS, WIDTH, Code, Value, specialize
from dusknet.kernels.cpu.int8 import QuantizationParams
from dusknet.kernels.cpu.jobs import Buffer, find_address
from dusknet.kernels.cpu.threads import Calls, count_parts
from dusknet.kernels.specs import Quantization

_COST = 16  # Quantising a value takes as long as this many multiplications of a matrix product.


class _Job(NamedTuple):
    input: Buffer
    output: Buffer
    images: int
    channels: int
    height: int
    width: int
    params: QuantizationParams


def quantize(x: Tensor, y: Tensor, quantization: Quantization) -> Launch:
    """Prepare the kernel. If `x` is the channels-first image, each pixel of `y` is one word."""
    images, channels, height, width = x.shape
    params = QuantizationParams.of(quantization)
    job = _Job(Buffer.of(x), Buffer.of(y), images, channels, height, width, params)
    kernel = specialize(emit, x.stride(3) == 1)
    return Launch("Numba", Calls.of(kernel, job, count_parts(_COST * x.numel(), images * height)))


def emit(code: Code, channels_first: bool) -> None:
    job = code.read_job(_Job)
    for line in code.loop(*code.share(job.images * job.height)):
        image, row = divmod(line, job.height)
        for column in code.loop(0, job.width, WIDTH if channels_first else 1):
            source, target = (find_address(x, image, row, column) for x in (job.input, job.output))
            if channels_first:
                words = _interleave_channels(code, job, source)
                code.store_first([(target, 0, words)], job.width - column)
                continue
            for channel in code.loop(0, job.channels, WIDTH):
                levels = int8.quantize(code.load(FLOATS, source, channel), job.params)
                code.store_first([(target, channel, levels)], job.channels - channel)


def _interleave_channels(code: Code, job: Any, source: Value) -> Value:
    """Return a word for each pixel of a vector. Its unused bytes repeat the last channel."""
    words = code.convert(0, INTS)
    for byte in range(4):
        x = code.load(FLOATS, source, (job.channels - 1).min(byte) * job.input.channel)
        words |= int8.quantize(x, job.params).cast("zext", INTS) << 8 * byte
    return words
