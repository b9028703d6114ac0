"""The exponential moving average of the weights, which `ema_decay` or `ema_alpha` turns on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dusknet.model.network import Network
from dusknet.model.weights_io import list_stored_tensors


class MovingAverage:
    """Averages every tensor of a weights file, including batch norm's running statistics."""

    def __init__(self, net: Network) -> None:
        self._settings = net.settings
        self._live = list_stored_tensors(net.layers, net.dialect)
        # The clones keep their strides, which lets a GPU update dozens of tensors in each launch.
        self.tensors = [tensor.clone() for tensor in self._live]

    def update(self, count: int) -> None:
        """Add the current weights to the average. `count` numbers the updates, starting at 1."""
        if self._settings.ema_decay:
            # The decay warms up, so that the average lags by about a tenth of the run so far.
            weight = 1 - min(self._settings.ema_decay, (1 + count) / (10 + count))
        else:
            # Early updates take a plain mean, or the first weights would dominate a short run.
            # While `count` <= 1, the weights are just copied.
            weight = max(1 - self._settings.ema_alpha, 1 / max(1, count))
        torch._foreach_lerp_(self.tensors, self._live, weight)

    def find_averages(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the average of each of these tensors of the network."""
        averages = dict(zip(map(Tensor.data_ptr, self._live), self.tensors, strict=True))
        return [averages[tensor.data_ptr()] for tensor in tensors]

    @contextmanager
    def swap_in(self) -> Iterator[None]:
        """Give the network the averaged weights for a while, and then restore its own."""
        own = [tensor.clone() for tensor in self._live]
        try:
            torch._foreach_copy_(self._live, self.tensors)
            yield
        finally:
            torch._foreach_copy_(self._live, own)
