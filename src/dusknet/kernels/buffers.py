"""The tensors that the inference kernels read and write.

A map is an (N, C, H, W) view of channels-last memory. In a map of signs, C counts int32 words, bit
b of word w is set where channel 32w + b is not negative, and spare bits are clear. A map that is
convolved lies inside a margin of zeros, so that no kernel tests for the image's edge. Only a GPU's
float maps have none: cuDNN and the copy engine do their own padding.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WORD = 32
_HUGE_PAGE = 2 << 20


class Launch(NamedTuple):
    """A kernel bound to its maps. It knows only their addresses, so they must outlive it."""

    kernel: str
    call: Callable[[], object]
    constants: Sequence[Tensor] = ()
    """Whatever else it knows the address of."""

    def run(self) -> None:
        """Unlike `call` alone, this keeps the constants alive."""
        self.call()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def count_words(channels: int) -> int:
    return -(-channels // WORD)


def pack_words(signs: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Pack the last axis."""
    octets = np.packbits(signs, axis=-1, bitorder="little")
    spare = [(0, 0)] * (signs.ndim - 1) + [(0, -octets.shape[-1] % 4)]
    return np.ascontiguousarray(np.pad(octets, spare)).view("<i4")


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. On a CPU, a large block gets huge pages where the system offers them."""
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(count, dtype=dtype, device=device)
    block = mmap.mmap(-1, round_up(size, _HUGE_PAGE), mmap.MAP_PRIVATE)
    with suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(block, dtype=dtype, count=count)


def allocate_buffer(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    margin: int = 0,
    channel_multiple: int = 1,
) -> Tensor:
    memory = allocate(count_elements(shape, margin, channel_multiple), dtype, device)
    return view_as_buffer(memory, shape, margin, channel_multiple)


def count_elements(shape: tuple[int, ...], margin: int, channel_multiple: int) -> int:
    """A vector's spare lanes may be read from past the last pixel."""
    return math.prod(_outer(shape, margin, channel_multiple)) + WORD


def view_as_buffer(
    memory: Tensor, shape: tuple[int, ...], margin: int, channel_multiple: int
) -> Tensor:
    (_, channels, height, width), outer = shape, _outer(shape, margin, channel_multiple)
    whole = memory[: math.prod(outer)].view(outer).permute(0, 3, 1, 2)
    return whole[:, :channels, margin : margin + height, margin : margin + width]


def _outer(shape: tuple[int, ...], margin: int, channel_multiple: int) -> tuple[int, ...]:
    images, channels, height, width = shape
    return images, height + 2 * margin, width + 2 * margin, round_up(channels, channel_multiple)


def include_halo(x: Tensor, margin: int) -> Tensor:
    """The map and so much of its margin. Raises if that would reach outside its memory."""
    images, channels, height, width = x.shape
    start = int(x.storage_offset()) - margin * (x.stride(2) + x.stride(3))
    shape = images, channels, height + 2 * margin, width + 2 * margin
    return x.as_strided(shape, x.stride(), start)
