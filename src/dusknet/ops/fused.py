"""PyTorch versions of the fused operations that graph passes insert. Kernels must match them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.specs import ConvSpec, Rounding
from dusknet.ops.activations import activate
from dusknet.ops.binary import pack_bits, unpack_bits
from dusknet.ops.int8 import dequantize, quantize
from dusknet.ops.resample import max_pool, upsample


def copy_to_buffer(x: Tensor) -> Tensor:
    """Copy a PyTorch operation's result to memory at a fixed address, which kernels require."""
    return x.clone(memory_format=torch.channels_last)


def resample(x: Tensor, size: int, stride: tuple[int, int], padding: int, repeats: int) -> Tensor:
    return upsample(max_pool(x, size, stride, padding), repeats)


def view_channels(x: Tensor, start: int, stop: int) -> Tensor:
    return x[:, start:stop]


def concat_buffers(parts: list[Tensor]) -> Tensor:
    """Concatenate channels. In compiled inference, kernels write into the result directly."""
    return torch.cat(parts, 1)


def fused_convolve(x: Tensor, conv: ConvSpec, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """Convolve, scale, activate and add `residual`. Return the float64 result and its sign bits.

    With an `output_quantization`, the result is bytes instead.
    """
    for earlier in conv.earlier:
        x, _ = fused_convolve(x, replace(earlier, earlier=()), None)
    weight, scale, bias = (
        torch.from_numpy(array).to(x.device, torch.float64)
        for array in (conv.weight, conv.scale, conv.bias)
    )
    if conv.binary:
        x, weight = unpack_bits(x)[:, : weight.shape[-1]], 2 * weight - 1
    if conv.input_quantization:
        x = x.double() - conv.input_quantization.zero_point
    if conv.residual_quantization and residual is not None:
        residual = dequantize(residual, conv.residual_quantization)
    groups = conv.count if conv.depthwise else conv.groups
    padded = F.pad(x.double(), [conv.padding] * 4, value=conv.pad_value)
    sums = F.conv2d(padded, weight.permute(0, 3, 1, 2), None, conv.stride, 0, conv.dilation, groups)
    if conv.rounding:
        sums = _round_sums(sums, conv.rounding)
    z = scale[:, None, None] * sums + bias[:, None, None]
    y = activate(z, conv.activation) if conv.activation else z.maximum(conv.slope * z)  # type: ignore[arg-type]
    if conv.head_activation is not None:
        a, b, c = torch.from_numpy(conv.head_activation).to(z)[:, :, None, None]
        y = a * z.sigmoid() + b * z + c
    if conv.pool_size > 1:
        y = max_pool(y, conv.pool_size, (2, 2), conv.pool_size - 1)
    if residual is not None:
        y = F.leaky_relu(y + residual, conv.slope_after_add)
    if conv.bits_affine is None:
        bits = pack_bits(y)
    else:
        a, b = torch.from_numpy(conv.bits_affine).to(y)[:, :, None, None]
        bits = pack_bits(a * (y.half() if conv.rounding else y) + b)
    return quantize(y, conv.output_quantization) if conv.output_quantization else y, bits


def _round_sums(sums: Tensor, rounding: Rounding) -> Tensor:
    if rounding.magnitude is not None:
        sums = sums * torch.from_numpy(rounding.magnitude).to(sums)[:, None, None]
    return sums.half() - torch.from_numpy(rounding.mean).to(sums)[:, None, None]
