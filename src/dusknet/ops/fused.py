"""The fused operations that graph passes insert. Each is the reference of its kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.specs import ConvSpec
from dusknet.ops.activations import activate
from dusknet.ops.binary import (
    pack_bits,
    unpack_bits,
)
from dusknet.ops.resample import max_pool, upsample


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


def fused_convolve(x: Tensor, filters: ConvSpec, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result in doubles, and its signs."""
    weight, gain, bias = (
        torch.from_numpy(array).to(x.device, torch.float64)
        for array in (filters.weight, filters.scale, filters.bias)
    )
    if filters.binary:
        x, weight = unpack_bits(x)[:, : weight.shape[-1]], 2 * weight - 1
    groups = filters.count if filters.depthwise else 1
    padded = F.pad(x.double(), [filters.padding] * 4, value=filters.pad_value)
    sums = F.conv2d(padded, weight.permute(0, 3, 1, 2), None, filters.stride, groups=groups)
    z = gain[:, None, None] * sums + bias[:, None, None]
    y = activate(z, filters.activation) if filters.activation else z.maximum(filters.slope * z)  # type: ignore[arg-type]
    if filters.head_activation is not None:
        a, b, c = torch.from_numpy(filters.head_activation).to(z)[:, :, None, None]
        y = a * z.sigmoid() + b * z + c
    y = y if residual is None else y + residual
    return y, pack_bits(y)
