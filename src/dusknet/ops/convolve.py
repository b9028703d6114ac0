"""Float convolution."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.ops.primitive import primitive

_ONEDNN_BLOCK = 16


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: int
    dilation: int = 1
    groups: int = 1


@primitive
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolve in the dtype of `x`, casting the weight and bias to it."""
    # oneDNN's backward pass corrupts memory for a strided 1x1 convolution of under 16 channels,
    # so the stride is applied by slicing instead.
    thin = weight.shape[1] < _ONEDNN_BLOCK and weight.shape[2:] == (1, 1) and not geometry.padding
    if thin and x.is_cpu and weight.requires_grad and torch.is_grad_enabled():
        down, across = geometry.stride
        x, geometry = x[..., ::down, ::across], geometry._replace(stride=(1, 1))
    return F.conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *geometry)
