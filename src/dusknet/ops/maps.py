"""Operations on maps of floats, in plain PyTorch: the references of the steps that run them."""

import torch
from torch import Tensor

from dusknet.ops.max_pool import max_pool
from dusknet.ops.upsample import upsample


def copy_to_buffer(x: Tensor) -> Tensor:
    """A copy of what PyTorch has made, in a place that kernels know."""
    return x.clone(memory_format=torch.channels_last)


def resample(x: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int) -> Tensor:
    return upsample(max_pool(x, size, stride, padding), repeats)


def view_channels(x: Tensor, start: int, stop: int) -> Tensor:
    return x[:, start:stop]


def concat_buffers(parts: list[Tensor]) -> Tensor:
    """No work in a plan, where each part is written straight to its place."""
    return torch.cat(parts, 1)
