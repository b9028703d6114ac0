"""A sigmoid on some channels, and then a linear map of each."""

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.ops.primitive import primitive


@primitive
def activate_head(x: Tensor, chosen: Tensor | None, gain: Tensor | None, offset: Tensor) -> Tensor:
    """The others are (C, 1, 1). None stands for no channel, and for no linear map."""
    y = to_full_precision(x)
    y = y if chosen is None else y.sigmoid().where(chosen, y)
    return y if gain is None else torch.addcmul(offset, y, gain)


def to_head_coefficients(chosen: Tensor | None, gain: Tensor | None, offset: Tensor) -> Tensor:
    """The same as rows a, b and c, for each channel's a * sigmoid(x) + b * x + c."""
    share = torch.zeros_like(offset) if chosen is None else chosen.to(offset)
    scale = 1 if gain is None else gain
    return torch.stack([scale * share, scale * (1 - share), offset]).flatten(1).float()
