"""The CPU's inference kernels."""

import torch
from torch import Tensor

from dusknet.kernels.backend import Backend, FloatKernels
from dusknet.kernels.cpu import bits, convolution, resample
from dusknet.kernels.cpu.vectors import FEATURES, HALF


def _channel_multiple(channels: int) -> int:
    """Pixels start on cache lines, unless several fit in one."""
    return HALF if channels > HALF else 4


def _image_map(shape: tuple[int, ...], device: torch.device, margin: int) -> Tensor:
    """Channels first, so that a vector is neighbouring pixels."""
    images, channels, height, width = shape
    outer = images, channels, height + 2 * margin, width + 2 * margin
    whole = torch.zeros(outer, dtype=torch.float32, device=device)
    return whole[..., margin : margin + height, margin : margin + width]


_FLOATS = FloatKernels(resample.resample, granule=1, need_margins=True, fewest_filters=16)

BACKEND = Backend(
    convolution.convolve,
    bits.pack_bits,
    bits.pool_bits,
    image_type=torch.float32,
    image_map=_image_map,
    channel_multiple=_channel_multiple,
    floats=_FLOATS if "+avx2" in FEATURES else None,  # others are not measured against PyTorch
)
