"""The twins of the structs in structs.cuh."""

from ctypes import Structure, c_uint, c_void_p
from typing import Self

import torch
from torch import Tensor

from dusknet.errors import DusknetError

FLOAT_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat"}
VEC8 = 8  # the channels that a thread loads or stores at once
_LIMIT = 2**31  # of anything that a kernel counts
_THREADS = 256


class Divisor(Structure):
    _fields_ = (("value", c_uint), ("magic", c_uint), ("shift", c_uint))

    @classmethod
    def of(cls, value: int) -> Self:
        """Exact for dividends below 2**31 (Granlund and Montgomery, 1994)."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, -(-(1 << shift) // value), shift)


class Pixels(Structure):
    _fields_ = (("count", c_uint), ("per_image", Divisor), ("per_row", Divisor))

    @classmethod
    def of(cls, x: Tensor) -> Self:
        images, _, height, width = x.shape
        count = countable(images * height * width)
        return cls(count, Divisor.of(height * width), Divisor.of(width))


class Map(Structure):
    _fields_ = (
        ("origin", c_void_p),
        *((name, c_uint) for name in ("image", "channel", "row", "column")),
    )

    @classmethod
    def of(cls, x: Tensor | None) -> Self:
        return cls() if x is None else cls(x.data_ptr(), *map(countable, x.stride()))


def countable(count: int) -> int:
    if count >= _LIMIT:
        raise DusknetError("the input is too large for the GPU's kernels; use a smaller batch")
    return count


def flat_grid(threads: int) -> tuple[int, int]:
    """The blocks and their size, for so many threads that share nothing."""
    return -(-countable(threads) // _THREADS), _THREADS
