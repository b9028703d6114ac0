"""Recurrent networks that predict the next symbol: generation, validation and training."""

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
from dusknet.formats.lists import parse_symbols, read_tokenized
from dusknet.formats.reading import read_bytes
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
_RESTART_PROBABILITY = 1 / 64
# To find where it was in the text, a resumed run replays this many iterations of `_load_batches`.
# That fails only if a cursor never jumped in them, which has a probability of 2e-14.
_REPLAYED_ITERATIONS = 2000
_LOG_LINE = (
    "{iteration}: {loss:f}, {average_loss:f} avg, {rate:f} rate, {seconds:f} seconds, "
    "{epochs:f} epochs"
)


def count_symbols(net: Network) -> int:
    """Return the vocabulary's size. Raise if the network's input and output do not suit text."""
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
    """A network that reads one text. Its hidden state carries over from each call to the next."""

    def __init__(self, net: Network, device: torch.device) -> None:
        self.symbols = count_symbols(net)
        self._net, self._device = net.eval().requires_grad_(False).to(device), device

    def read(self, text: Tensor) -> Tensor:
        """Return, for each symbol of `text`, the probabilities of the symbol that follows."""
        self._net.set_time_steps(len(text), stateful=True)
        with compute_on(self._device):
            return self._net(to_one_hot(text.to(self._device), self.symbols))[0].flatten(1)

    def generate(self, prompt: Tensor, temperature: float) -> Iterator[int]:
        for layer in self._net.layers:
            if isinstance(layer, Softmax):
                layer.options = replace(layer.options, temperature=temperature)
        while True:
            probs = self.read(prompt)[-1].cpu()
            if not probs.isfinite().all():
                raise DusknetError("the network's state has overflowed", self._net.net_section.path)
            prompt = probs.where(probs >= min(_NEGLIGIBLE, float(probs.max())), 0).multinomial(1)
            yield int(prompt)

    def accumulate_cross_entropy(self, text: Tensor) -> Iterator[CrossEntropy]:
        """Yield the running total of the cross-entropy, over every symbol but the first."""
        bits = 0.0
        for start in range(0, len(text) - 1, _WINDOW):
            window = text[start : start + _WINDOW + 1].long()
            probs = self.read(window[:-1]).cpu().gather(1, window[1:, None])
            bits -= float(probs.clamp(min=1e-38).log2().sum())
            yield CrossEntropy(start + len(probs), bits)


@dataclass(frozen=True, kw_only=True)
class TextOptions(TrainOptions):
    file: str = "data/shakespeare.txt"
    tokenized: bool = False
    backup: str = "backup"


def read_symbols(path: StrPath, count: int, tokenized: bool) -> Tensor:
    if tokenized:
        return torch.from_numpy(read_tokenized(path, count))
    return torch.tensor(parse_symbols(read_bytes(path, any_content=True), count, path))


def train_on_text(
    cfg: StrPath, weights: StrPath | None, options: TextOptions, callback: Callback
) -> Path:
    with open_session(options) as session:
        net = session.load_network(cfg, weights)
        text = read_symbols(options.file, count_symbols(net), options.tokenized)
        if len(text) < 2:
            raise DusknetError("has no text to train on", options.file)
        net.set_time_steps(net.settings.time_steps, stateful=True)
        batches = partial(_load_batches, net, text.to(session.device))
        checkpoints = CheckpointWriter([net], Path(options.backup), dot_backup=True)
        job = TrainJob("text", _LOG_LINE, len(text), batches, checkpoints, unit="symbols")
        return session.train(session.make_trainer(net), job, callback)


def _load_batches(net: Network, text: Tensor, config: LoaderConfig) -> Batches:
    """Yield batches read by parallel cursors ("streams") that sometimes jump in the text."""
    s, count, uploader = net.settings, count_symbols(net), Uploader(config.device)
    steps = s.subdivisions * s.time_steps
    streams, offsets = s.batch // steps, torch.arange(steps + 1, device=text.device)[:, None]
    own, positions = config.shard.get_slice(streams), np.zeros(streams, np.int64)
    start = config.iterations.start
    first = max(config.origin or start, start - _REPLAYED_ITERATIONS)
    for iteration in range(first, config.iterations.stop):
        rng = make_rng(config.seed, RngStream.BATCH, iteration)
        restarts = (rng.random(streams) < _RESTART_PROBABILITY) | (iteration == first)
        positions = np.where(restarts, rng.integers(len(text), size=streams), positions + steps)
        if iteration in config.iterations:
            with use_device(config.device):
                starts, restarted = uploader.upload(uploader.stage([positions[own], restarts[own]]))
            for layer in net.recurrent:
                layer.reset_state(restarted)
            symbols = text[(starts + offsets) % len(text)]
            yield to_one_hot(symbols[:-1], count), to_one_hot(symbols[1:], count)
