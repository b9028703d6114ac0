"""The arguments of the convolution kernels, and the code that finds and prefetches their pixels."""

from typing import Any, NamedTuple

from dusknet.kernels.cpu.codegen import INT, Code, Operand, Value
from dusknet.kernels.cpu.int8 import QuantizationParams
from dusknet.kernels.cpu.jobs import Buffer, find_address, to_dtype


class Lines(NamedTuple):
    """An array of offsets in bytes, one for each cache line that is to be prefetched."""

    address: int = 0
    length: int = 0
    itemsize: int = 4  # The bytes from one channel of the buffer to the next.


class AmxParams(NamedTuple):
    """The shapes that amx.py works in."""

    config: int = 0  # The address of the tiles' configuration.
    segment_pixels: int = 0
    step_words: int = 0
    strip_pairs: int = 0


class Job(NamedTuple):
    """The arguments of a CPU convolution kernel, which reads them as a C struct."""

    images: int
    height: int
    width: int
    filters: int
    # The input. Indexing it by an output pixel gives the top left corner of that pixel's window.
    windows: Buffer
    residual: Buffer  # The residual may be the same buffer as `out`.
    out: Buffer
    bits: Buffer
    row_step: int  # The offset from one row of a window to the next.
    slope: float
    slope_after_add: float
    # The next four fields are the addresses of arrays. Each kernel has its own order of weights.
    weights: int
    scale: int
    bias: int
    table: int  # A table from xnor_tables.py, or `ConvSpec.head_activation` by vector of filters.
    # The remaining fields are for some of the kernels.
    taps: int = 0  # The length of one dot product, in floats or in 32-bit words of bits or bytes.
    offsets: int = 0  # The address of each tap's offset from the corner of its window.
    starts: int = 0  # The address of each block of filters' first input channel.
    table_rows: int = 0  # The address of each output pixel's offset in an XNOR layer's `table`.
    lookup_tables: int = 0  # The address of the tables of xnor_lookup.py.
    block_tiles: int = 0  # The most tiles that Winograd's method transforms together.
    amx: AmxParams = AmxParams()
    bits_affine: int = 0  # The address of `ConvSpec.bits_affine`, as [word][scale or bias][filter].
    residual_quantization: QuantizationParams = QuantizationParams()
    out_quantization: QuantizationParams = QuantizationParams()
    # A tile jumps between pixels, which hardware prefetchers do not follow, so kernels prefetch.
    window_lines: Lines = Lines()
    residual_lines: Lines = Lines()
    out_lines: Lines = Lines()


JOB = to_dtype(Job)


class Pixel(NamedTuple):
    """The addresses of an output pixel's first channel in each of the job's buffers."""

    residual: Value
    out: Value
    bits: Value


def find_pixel(job: Job, image: Value, row: Value, column: Value) -> Pixel:
    return Pixel(*(find_address(getattr(job, name), image, row, column) for name in Pixel._fields))


def emit_prefetches(
    code: Code, lines: Any, base: Value, start: Operand = 0, stop: Operand = 1, parts: int = 1
) -> None:
    """Prefetch the lines from `base`. If they are cut into `parts`, take only a range of those."""
    for i in code.loop(lines.length * start // parts, lines.length * stop // parts):
        code.prefetch(base + code.load(INT, lines.address, i))
