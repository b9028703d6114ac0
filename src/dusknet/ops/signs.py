"""Operations on packed signs, in plain PyTorch.

The compiler puts these in its graphs and runs a kernel for each. They are the kernels' references.
kernels/maps.py describes the packing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.filters import ConvSpec
from dusknet.kernels.maps import WORD
from dusknet.ops.activations import activate
from dusknet.ops.max_pool import max_pool


def pack_bits(x: Tensor) -> Tensor:
    bits = F.pad((x >= 0).long(), (0, 0, 0, 0, 0, -x.shape[1] % WORD)).unflatten(1, (-1, WORD))
    return (bits << _places(x)).sum(2).int()


def unpack_bits(signs: Tensor) -> Tensor:
    """As floats, 1 and -1, spare bits included."""
    return (signs[:, :, None] >> _places(signs) & 1).flatten(1, 2).float() * 2 - 1


def pool_bits(signs: Tensor, size: int, stride: tuple[int, int], padding: int) -> Tensor:
    return pack_bits(max_pool(unpack_bits(signs), size, stride, padding))


def upsample_bits(signs: Tensor, factor: int) -> Tensor:
    return signs.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


def concat_bits(parts: list[Tensor]) -> Tensor:
    """Only the last part may have spare bits."""
    return torch.cat(parts, 1)


def fused_convolve(x: Tensor, filters: ConvSpec, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result in doubles, and its signs."""
    weight, gain, bias = (
        torch.from_numpy(array).to(x.device, torch.float64)
        for array in (filters.weight, filters.gain, filters.bias)
    )
    if filters.binary:
        x, weight = unpack_bits(x)[:, : weight.shape[-1]], 2 * weight - 1
    groups = filters.count if filters.depthwise else 1
    padded = F.pad(x.double(), [filters.padding] * 4, value=filters.border)
    sums = F.conv2d(padded, weight.permute(0, 3, 1, 2), None, filters.stride, groups=groups)
    z = gain[:, None, None] * sums + bias[:, None, None]
    y = activate(z, filters.curve) if filters.curve else z.maximum(filters.slope * z)  # type: ignore[arg-type]
    if filters.blend is not None:
        a, b, c = torch.from_numpy(filters.blend).to(z)[:, :, None, None]
        y = a * z.sigmoid() + b * z + c
    y = y if residual is None else y + residual
    return y, pack_bits(y)


def _places(like: Tensor) -> Tensor:
    return torch.arange(WORD, device=like.device)[:, None, None]
