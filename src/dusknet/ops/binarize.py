"""The signs that binary and XNOR convolutions work on, as floats."""

import torch
from torch import Tensor

from dusknet.ops.straight_through import straight_through


def binarize_weights(weight: Tensor) -> Tensor:
    """Each weight's sign times its filter's mean magnitude. Zero counts as negative."""
    magnitude = weight.abs().mean((1, 2, 3), keepdim=True)
    return straight_through(torch.where(weight > 0, magnitude, -magnitude), weight)


def binarize_inputs(x: Tensor) -> Tensor:
    """Signs, with a gradient only where |x| < 1. Zero counts as positive."""
    signs = (x >= 0).to(x.dtype) * 2 - 1
    return straight_through(signs, torch.nn.functional.hardtanh(x)) if x.requires_grad else signs
