"""Nearest-neighbour upsampling."""

import torch.nn.functional as F
from torch import Tensor

from dusknet.ops.primitive import primitive


@primitive
def upsample(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, (x.shape[2] * factor, x.shape[3] * factor))
