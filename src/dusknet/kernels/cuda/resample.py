"""The launcher of resample.cu, which max-pools and upsamples float buffers."""

from ctypes import Structure, c_int

from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import FLOAT_TYPES, VEC8, Buffer, Divisor, Pixels, make_grid


class _ResampleArgs(Structure):
    _fields_ = (
        *(("input", Buffer), ("output", Buffer), ("pixels", Pixels)),
        *(("vec8s", Divisor), ("repeats", Divisor)),
        *((name, c_int) for name in ("height", "width", "stride_y", "stride_x", "padding")),
    )


def resample(
    x: Tensor, out: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int
) -> Launch:
    """Prepare a kernel that max-pools, then upsamples by `repeats`. `padding` counts both sides."""
    pixels, vec8s = Pixels(out), -(-x.shape[1] // VEC8)
    layout = *map(Buffer.from_tensor, (x, out)), pixels, Divisor(vec8s), Divisor(repeats)
    args = _ResampleArgs(*layout, *x.shape[2:], *stride, padding // 2)
    definitions: dict[str, int | str] = {"Float": FLOAT_TYPES[x.dtype], "SIZE": size}
    grid = make_grid(pixels.count * vec8s)
    call = driver.bind("resample.cu:resample", definitions, x.device, *grid, args, pdl=True)
    return Launch("CUDA", call)
