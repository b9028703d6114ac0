"""Predicting the next symbol."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dusknet.devices import compute_on
from dusknet.errors import DusknetError
from dusknet.layers.base import INPUT
from dusknet.layers.softmax import Softmax
from dusknet.network import Network
from dusknet.ops.claims import one_hot

_WINDOW = 1000
_NEGLIGIBLE = 1e-4


def count_symbols(net: Network) -> int:
    """Raises unless the network maps one symbol to the probabilities of the next."""
    shape, outputs = net.shapes[INPUT], math.prod(net.shapes[len(net.layers) - 1])
    if shape != (outputs, 1, 1) or not any(isinstance(each, Softmax) for each in net.layers):
        cause = "a network for text needs inputs=N in [net], and a [softmax] over N outputs"
        raise DusknetError(cause, net.net_section.path)
    return outputs


def to_one_hot(symbols: Tensor, count: int) -> Tensor:
    return one_hot(symbols.flatten(), count).float()[:, :, None, None]


class CrossEntropy(NamedTuple):
    symbols: int
    bits: float


class TextModel:
    """Follows one text: each call goes on from the last."""

    def __init__(self, net: Network, device: torch.device) -> None:
        self.symbols = count_symbols(net)
        self._net, self._device = net.eval().requires_grad_(False).to(device), device

    def read(self, text: Tensor) -> Tensor:
        """The probabilities of what follows each symbol."""
        self._net.set_time_steps(len(text), remembering=True)
        with compute_on(self._device):
            return self._net(to_one_hot(text.to(self._device), self.symbols))[0].flatten(1)

    def generate(self, opening: Tensor, temperature: float) -> Iterator[int]:
        for layer in self._net.layers:
            if isinstance(layer, Softmax):
                layer.options = replace(layer.options, temperature=temperature)
        while True:
            odds = self.read(opening)[-1].cpu()
            if not odds.isfinite().all():
                raise DusknetError("the network's state has overflowed", self._net.net_section.path)
            opening = odds.where(odds >= min(_NEGLIGIBLE, float(odds.max())), 0).multinomial(1)
            yield int(opening)

    def accumulate_cross_entropy(self, text: Tensor) -> Iterator[CrossEntropy]:
        """Over every symbol but the first."""
        bits = 0.0
        for start in range(0, len(text) - 1, _WINDOW):
            window = text[start : start + _WINDOW + 1].long()
            odds = self.read(window[:-1]).cpu().gather(1, window[1:, None])
            bits -= float(odds.clamp(min=1e-38).log2().sum())
            yield CrossEntropy(start + len(odds), bits)
