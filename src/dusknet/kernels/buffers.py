"""The buffers that the inference kernels read and write.

A buffer is an (N, C, H, W) view of channels-last memory. It may have a halo, a border of zeros that
saves a convolution from testing for the image's edge. In a buffer of packed bits, C counts int32
words. Bit b of word w is set where channel 32w + b is not negative, and unused bits are clear.
In a buffer of bytes, each pixel is a whole number of words, and the halo holds the zero point.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

WORD = 32
_HUGE_PAGE = 2 << 20
_BYTES_MARGIN = 128


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    halo: int = 0  # The width of the padding around each image, in pixels.
    channel_multiple: int = 1  # Each pixel's channels are padded to a multiple of this number.
    zero_point: int = 0  # The value that stands for zero in the padding.

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The (N, H, W, C) shape in memory, with the halo and the channel padding."""
        images, channels, height, width = self.shape
        border = 2 * self.halo
        return images, height + border, width + border, round_up(channels, self.channel_multiple)

    @property
    def numel(self) -> int:
        """The number of elements to allocate. It includes a margin, as SIMD loads pass the end."""
        return math.prod(self.padded_shape) + (_BYTES_MARGIN if self.dtype == torch.uint8 else WORD)

    def view(self, memory: Tensor) -> Tensor:
        (_, channels, height, width), halo = self.shape, self.halo
        padded = memory[: math.prod(self.padded_shape)].view(self.padded_shape).permute(0, 3, 1, 2)
        return padded[:, :channels, halo : halo + height, halo : halo + width]


class Launch(NamedTuple):
    """A kernel bound to the addresses of its buffers. The buffers must outlive the launch."""

    kernel: str
    call: Callable[[], object]
    constants: Sequence[Tensor] = ()  # Keeps alive the weights and tables that the kernel reads.

    def run(self) -> None:
        """Run the kernel. Unlike `call`, a reference to this method keeps `constants` alive."""
        self.call()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def count_words(channels: int) -> int:
    return -(-channels // WORD)


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate zeros. On a CPU, a large block gets huge pages where the system offers them."""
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
    halo: int = 0,
    channel_multiple: int = 1,
) -> Tensor:
    spec = TensorSpec(shape, dtype, halo, channel_multiple)
    return spec.view(allocate(spec.numel, dtype, device))


def include_halo(x: Tensor, halo: int) -> Tensor:
    """Widen the view `x` by `halo` pixels on every side. Raise if that exceeds its storage."""
    images, channels, height, width = x.shape
    start = int(x.storage_offset()) - halo * (x.stride(2) + x.stride(3))
    shape = images, channels, height + 2 * halo, width + 2 * halo
    return x.as_strided(shape, x.stride(), start)
