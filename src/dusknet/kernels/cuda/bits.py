"""The launchers of bits.cu."""

from ctypes import Structure, c_int, c_uint

import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import FLOAT_TYPES, Divisor, Map, Pixels, flat_grid


class _Packing(Structure):
    _fields_ = (
        *(("floats", Map), ("signs", Map), ("pixels", Pixels)),
        *(("octets", Divisor), ("channels", c_uint)),
    )


class _Pooling(Structure):
    _fields_ = (
        *(("input", Map), ("output", Map), ("pixels", Pixels), ("words", Divisor)),
        *((name, c_int) for name in ("height", "width", "size", "rows", "columns", "before")),
    )


def pack_bits(x: Tensor, signs: Tensor) -> Launch:
    """`x` may have any strides."""
    octets = Divisor.of(4 * signs.shape[1])
    job = _Packing(Map.of(x), Map.of(signs), Pixels.of(x), octets, x.shape[1])
    return _launch("pack_signs", job, 4 * signs.numel(), x.dtype, x.device)


def pool_bits(
    x: Tensor, pooled: Tensor, size: int, stride: tuple[int, int], padding: int
) -> Launch:
    """`padding` is the total of both sides."""
    maps = Map.of(x), Map.of(pooled), Pixels.of(pooled), Divisor.of(x.shape[1])
    job = _Pooling(*maps, *x.shape[2:], size, *stride, padding // 2)
    return _launch("pool_signs", job, pooled.numel(), torch.float16, x.device)


def _launch(
    name: str, job: Structure, threads: int, dtype: torch.dtype, device: torch.device
) -> Launch:
    definitions, grid = {"Float": FLOAT_TYPES[dtype]}, flat_grid(threads)
    return Launch("CUDA", driver.bind(f"bits.cu:{name}", definitions, device, *grid, job))
