"""Float convolution."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from dusknet.ops.primitive import primitive


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: int
    dilation: int = 1
    groups: int = 1


@primitive
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """In the precision of `x`, whatever the weights are kept in."""
    return F.conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *geometry)
