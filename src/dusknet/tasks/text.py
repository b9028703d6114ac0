"""Recurrent networks that predict the next symbol: generating, scoring and training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.data.loader import Batches, LoaderConfig
from dusknet.data.rng import RngStream, make_rng
from dusknet.data.uploader import Uploader
from dusknet.devices import compute_on, use_device
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes
from dusknet.formats.lists import bytes_as_symbols, read_tokenized
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.softmax import Softmax
from dusknet.model.network import Network
from dusknet.ops.losses.assign import one_hot
from dusknet.tasks.base import TrainOptions, open_session
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.writer import CheckpointWriter
from dusknet.training.job import TrainJob

_WINDOW = 1000
_NEGLIGIBLE = 1e-4
_RESTART_CHANCE = 1 / 64
_ITERATIONS_TO_FORGET = 2000  # the chance that a stream lasts so long is 2e-14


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


@dataclass(frozen=True, kw_only=True)
class TextOptions(TrainOptions):
    file: str = "data/shakespeare.txt"
    tokenized: bool = False
    backup: str = "backup"


def read_symbols(path: StrPath, count: int, tokenized: bool) -> Tensor:
    if tokenized:
        return torch.from_numpy(read_tokenized(path, count))
    return torch.tensor(bytes_as_symbols(read_bytes(path, any_content=True), count, path))


def train_on_text(
    cfg: StrPath, weights: StrPath | None, options: TextOptions, callback: Callback
) -> Path:
    with open_session(options) as start:
        net = start.network(cfg, weights)
        text = read_symbols(options.file, count_symbols(net), options.tokenized)
        if len(text) < 2:
            raise DusknetError("has no text to train on", options.file)
        net.set_time_steps(net.settings.time_steps, remembering=True)
        batches = partial(_windows, net, text.to(start.device))
        checkpoints = CheckpointWriter([net], Path(options.backup), dot_backup=True)
        return start.train(
            start.trainer(net), TrainJob("text", len(text), batches, checkpoints), callback
        )


def _windows(net: Network, text: Tensor, config: LoaderConfig) -> Batches:
    """Streams read on through the text, a window a subdivision. Now and then one starts afresh.

    Where they stand follows from the seed, so a resumed run retraces their latest moves.
    """
    s, count, uploader = net.settings, count_symbols(net), Uploader(config.device)
    steps = s.subdivisions * s.time_steps
    streams, ahead = s.batch // steps, torch.arange(steps + 1, device=text.device)[:, None]
    own, places = config.shard.of(streams), np.zeros(streams, np.int64)
    first = max(
        config.origin or config.iterations.start, config.iterations.start - _ITERATIONS_TO_FORGET
    )
    for iteration in range(first, config.iterations.stop):
        rng = make_rng(config.seed, RngStream.BATCH, iteration)
        restarts = (rng.random(streams) < _RESTART_CHANCE) | (iteration == first)
        places = np.where(restarts, rng.integers(len(text), size=streams), places + steps)
        if iteration in config.iterations:
            with use_device(config.device):
                starts, afresh = uploader.upload(uploader.stage([places[own], restarts[own]]))
            for layer in net.recurrent:
                layer.forget(afresh)
            symbols = text[(starts + ahead) % len(text)]
            yield to_one_hot(symbols[:-1], count), to_one_hot(symbols[1:], count)
