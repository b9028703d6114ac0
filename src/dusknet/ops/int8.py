"""Rounding activations and weights to 8 bits, and the PyTorch version of the kernel that does so.

Activations are unsigned, with one scale and zero point for a whole tensor. Weights are signed and
symmetric, with a scale for each filter.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.specs import MAX_ACTIVATION, MAX_WEIGHT, Quantization
from dusknet.ops.primitive import primitive


def quantize(x: Tensor, quantization: Quantization) -> Tensor:
    """Round `x` to bytes. Halves round to even, and values out of range saturate."""
    return _round_to_levels(x, quantization).to(torch.uint8)


def dequantize(levels: Tensor, quantization: Quantization) -> Tensor:
    return (levels.float() - quantization.zero_point) * quantization.scale


@primitive
def fake_quantize(x: Tensor, quantization: Quantization) -> Tensor:
    """Round `x` to the values that bytes can stand for, and keep its dtype."""
    return dequantize(_round_to_levels(x, quantization), quantization).to(x.dtype)


def quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 weights and each filter's scale.

    The scale also keeps the sum of the weights of channels 2n and 2n + 1 in range, because AVX2
    adds their products in 16 bits. Weights that are rounded already give the same integers again,
    apart from the sign, even after a batch norm has been folded into them.
    """
    weight = weight.detach()
    pairs = F.pad(weight, [0, 0, 0, 0, 0, weight.shape[1] % 2]).unflatten(1, (-1, 2)).sum(2)
    scales = torch.maximum(*(each.abs().amax((1, 2, 3)) for each in (weight, pairs))) / MAX_WEIGHT
    steps = weight / scales.where(scales > 0, 1).view(-1, 1, 1, 1)
    return steps.round().clamp(-MAX_WEIGHT, MAX_WEIGHT).to(torch.int8), scales


def fake_quantize_weights(weight: Tensor) -> Tensor:
    integers, scales = quantize_weights(weight)
    return integers * scales.view(-1, 1, 1, 1)


def _round_to_levels(x: Tensor, quantization: Quantization) -> Tensor:
    steps = (x.float() * (1 / quantization.scale)).round()
    return (steps + quantization.zero_point).clamp(0, MAX_ACTIVATION)
