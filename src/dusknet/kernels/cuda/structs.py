"""The ctypes mirrors of the structs in structs.cuh and int8.cuh, and the size of a 1-D grid."""

from ctypes import Structure, c_float, c_uint, c_void_p
from typing import Self

import torch
from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.kernels.specs import Quantization

CUDA_TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.uint8: "Byte",
    torch.int16: "BytePair",
}
VEC8 = 8  # A thread loads or stores this many adjacent channels at once.
_BLOCK_THREADS = 256


class Divisor(Structure):
    """Divides numbers below 2**31 by a multiply and a shift (Granlund and Montgomery, 1994)."""

    _fields_ = (("value", c_uint), ("magic", c_uint), ("shift", c_uint))

    def __init__(self, value: int) -> None:
        shift = 31 + (value - 1).bit_length()
        super().__init__(value, -(-(1 << shift) // value), shift)


class Pixels(Structure):
    _fields_ = (("count", c_uint), ("per_image", Divisor), ("per_row", Divisor))

    def __init__(self, x: Tensor) -> None:
        images, _, height, width = x.shape
        count = check_int32(images * height * width)
        super().__init__(count, Divisor(height * width), Divisor(width))


class Buffer(Structure):
    _fields_ = (("data", c_void_p), *((x, c_uint) for x in ("image", "channel", "row", "column")))

    @classmethod
    def from_tensor(cls, x: Tensor | None) -> Self:
        return cls() if x is None else cls(x.data_ptr(), *map(check_int32, x.stride()))


class QuantizationArgs(Structure):
    _fields_ = (("scale", c_float), ("inverse_scale", c_float), ("zero_point", c_float))

    def __init__(self, quantization: Quantization | None) -> None:
        scale, zero_point = quantization or Quantization(1)
        super().__init__(scale, 1 / scale, zero_point)


def check_int32(count: int) -> int:
    """Return `count`, or raise if it would overflow the kernels' 32-bit index arithmetic."""
    if count >= 2**31:
        raise DusknetError("the input is too large for the GPU's kernels; use a smaller batch")
    return count


def make_grid(threads: int) -> tuple[int, int]:
    """Return (blocks, threads per block) for a launch of at least `threads` threads."""
    return -(-check_int32(threads) // _BLOCK_THREADS), _BLOCK_THREADS
