"""The fixed blur that takes over a layer's stride under `antialiasing=`."""

import torch.nn.functional as F
from torch import Tensor


def antialias(x: Tensor, kind: int, stride: tuple[int, int]) -> Tensor:
    """Kind 2 is a 2x2 mean. Any other is the 3x3 binomial blur, which is that mean twice."""
    if kind != 2:
        x = F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 1)
    return F.avg_pool2d(x, 2, stride)
