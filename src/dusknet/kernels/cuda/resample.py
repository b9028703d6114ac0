"""The launcher of resample.cu."""

from ctypes import Structure, c_int

from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import FLOAT_TYPES, VEC8, Divisor, Map, Pixels, flat_grid


class _Resampling(Structure):
    _fields_ = (
        *(("input", Map), ("output", Map), ("pixels", Pixels)),
        *(("octets", Divisor), ("repeats", Divisor)),
        *((name, c_int) for name in ("height", "width", "rows", "columns", "before")),
    )


def resample(
    x: Tensor, y: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int
) -> Launch:
    """`padding` is the total of both sides."""
    pixels, octets = Pixels.of(y), -(-x.shape[1] // VEC8)
    maps = Map.of(x), Map.of(y), pixels, Divisor.of(octets), Divisor.of(repeats)
    job = _Resampling(*maps, *x.shape[2:], *stride, padding // 2)
    definitions: dict[str, int | str] = {"Float": FLOAT_TYPES[x.dtype], "SIZE": size}
    grid = flat_grid(pixels.count * octets)
    call = driver.bind("resample.cu:resample", definitions, x.device, *grid, job, early=True)
    return Launch("CUDA", call)
