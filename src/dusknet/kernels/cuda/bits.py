"""The launchers of bits.cu, which packs floats into bits and max-pools packed bits."""

from ctypes import Structure, c_int, c_uint

import torch
from torch import Tensor

from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import CUDA_TYPES, Buffer, Divisor, Pixels, make_grid


class _PackArgs(Structure):
    _fields_ = (
        *(("input", Buffer), ("out_bits", Buffer), ("pixels", Pixels)),
        *(("bytes", Divisor), ("channels", c_uint)),
    )


class _PoolArgs(Structure):
    _fields_ = (
        *(("input", Buffer), ("output", Buffer), ("pixels", Pixels), ("words", Divisor)),
        *((name, c_int) for name in ("height", "width", "size", "stride_y", "stride_x", "padding")),
    )


def pack_bits(x: Tensor, out_bits: Tensor) -> Launch:
    """Prepare the kernel that writes `x >= 0` as packed bits. `x` may have any strides."""
    buffers = map(Buffer.from_tensor, (x, out_bits))
    args = _PackArgs(*buffers, Pixels(x), Divisor(4 * out_bits.shape[1]), x.shape[1])
    return _bind("pack_bits", args, 4 * out_bits.numel(), x.dtype, x.device)


def pool_bits(x: Tensor, out: Tensor, size: int, stride: tuple[int, int], padding: int) -> Launch:
    """Prepare a max pool of packed bits. `padding` is the sum of the padding on both sides."""
    layout = *map(Buffer.from_tensor, (x, out)), Pixels(out), Divisor(x.shape[1])
    args = _PoolArgs(*layout, *x.shape[2:], size, *stride, padding // 2)
    return _bind("pool_bits", args, out.numel(), torch.float16, x.device)


def _bind(
    name: str, args: Structure, threads: int, dtype: torch.dtype, device: torch.device
) -> Launch:
    definitions = {"Float": CUDA_TYPES[dtype]}
    call = driver.bind(f"bits.cu:{name}", definitions, device, *make_grid(threads), args)
    return Launch("CUDA", call)
