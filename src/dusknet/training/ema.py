"""The exponential moving average of the weights, which `ema_alpha` turns on."""

import torch

from dusknet.model.network import Network
from dusknet.model.weights_io import list_stored_tensors


class MovingAverage:
    def __init__(self, net: Network) -> None:
        self._alpha = net.settings.ema_alpha
        self._live = list_stored_tensors(net.layers, net.dialect)
        self.tensors = [tensor.clone() for tensor in self._live]

    def update(self, count: int) -> None:
        """Add the current weights to the average. `count` numbers the updates, starting at 1."""
        # Early updates take a plain mean, or the first weights would dominate a short run. While
        # `count` <= 1, the weights are just copied.
        torch._foreach_lerp_(self.tensors, self._live, max(1 - self._alpha, 1 / max(1, count)))
