"""The launcher of resample.cu, which max-pools, upsamples and quantises buffers."""

from ctypes import Structure, c_int

from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.structs import (
    CUDA_TYPES,
    VEC8,
    Buffer,
    Divisor,
    Pixels,
    QuantizationArgs,
    make_grid,
)
from dusknet.kernels.specs import Quantization


class _ResampleArgs(Structure):
    _fields_ = (
        *(("input", Buffer), ("output", Buffer), ("pixels", Pixels)),
        *(("vec8s", Divisor), ("repeats", Divisor)),
        *((name, c_int) for name in ("height", "width", "stride_y", "stride_x", "padding")),
        ("quantization", QuantizationArgs),
    )


def resample(
    x: Tensor,
    out: Tensor,
    size: int,
    stride: tuple[int, int],
    padding: int,
    repeats: int,
    quantization: Quantization | None = None,
) -> Launch:
    """Prepare a kernel that max-pools, then upsamples by `repeats`. `padding` counts both sides."""
    pixels, vec8s = Pixels(out), -(-x.shape[1] // VEC8)
    layout = *map(Buffer.from_tensor, (x, out)), pixels, Divisor(vec8s), Divisor(repeats)
    args = _ResampleArgs(
        *layout, *x.shape[2:], *stride, padding // 2, QuantizationArgs(quantization)
    )
    definitions: Definitions = {
        "Input": CUDA_TYPES[x.dtype],
        "Output": CUDA_TYPES[out.dtype],
        "SIZE": size,
    }
    grid = make_grid(pixels.count * vec8s)
    call = driver.bind("resample.cu:resample", definitions, x.device, *grid, args, pdl=True)
    return Launch("CUDA", call)


def quantize(x: Tensor, out: Tensor, quantization: Quantization) -> Launch:
    return resample(x, out, 1, (1, 1), 0, 1, quantization)
