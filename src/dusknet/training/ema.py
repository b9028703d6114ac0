"""`ema_alpha`: a moving average of the weights."""

import torch

from dusknet.model import weights_io
from dusknet.model.network import Network


class MovingAverage:
    """Of all that a weights file holds."""

    def __init__(self, net: Network) -> None:
        self._alpha = net.settings.ema_alpha
        self._live = weights_io.list_stored_tensors(net.layers, net.dialect)
        self.tensors = [tensor.clone() for tensor in self._live]

    def update(self, count: int) -> None:
        """`count` iterations are in the average by now. Up to the first, it follows the weights."""
        # A plain mean at first, or the starting point would outweigh the rest in a short run.
        torch._foreach_lerp_(self.tensors, self._live, max(1 - self._alpha, 1 / max(1, count)))
