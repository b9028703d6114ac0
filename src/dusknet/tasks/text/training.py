"""Training on a text, with backpropagation through `time_steps` symbols."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dusknet.data.loader import Batches
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes
from dusknet.formats.tokens import bytes_as_symbols, read_tokenized
from dusknet.network import Network
from dusknet.tasks.starting import RunOptions, Start
from dusknet.tasks.text.model import as_inputs, symbol_count
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.loop import Run, Watcher, run_training
from dusknet.training.trainer import Trainer

_RESTART_CHANCE = 1 / 64


@dataclass(frozen=True, kw_only=True)
class TextOptions(RunOptions):
    file: str = "data/shakespeare.txt"
    tokenized: bool = False
    backup: str = "backup"


def read_symbols(path: StrPath, count: int, tokenized: bool) -> Tensor:
    if tokenized:
        return torch.from_numpy(read_tokenized(path, count))
    return torch.tensor(bytes_as_symbols(read_bytes(path, any_content=True), count, path))


def train_on_text(
    cfg: StrPath, weights: StrPath | None, options: TextOptions, watcher: Watcher
) -> Path:
    start = Start(options)
    net = start.network(cfg, weights)
    text = read_symbols(options.file, symbol_count(net), options.tokenized)
    if len(text) < 2:
        raise DusknetError("has no text to train on", options.file)
    net.set_time_steps(net.settings.time_steps, remembering=True)
    trainer = Trainer(net, precision=options.precision)
    batches = _windows(net, text.to(start.device), start.feed(trainer, weights).iterations)
    run = Run("text", len(text), Checkpoints([net], Path(options.backup), dot_backup=True))
    return run_training(trainer, batches, run, watcher)


def _windows(net: Network, text: Tensor, iterations: range) -> Batches:
    """Streams read on through the text, a window a subdivision. Now and then one starts afresh."""
    s, count = net.settings, symbol_count(net)
    steps = s.subdivisions * s.time_steps
    streams, ahead = s.batch // steps, torch.arange(steps + 1, device=text.device)[:, None]
    places = torch.randint(len(text), (streams,), device=text.device)
    for _ in iterations:
        symbols = text[(places + ahead) % len(text)]
        yield as_inputs(symbols[:-1], count), as_inputs(symbols[1:], count)
        restarts = torch.rand(streams, device=text.device) < _RESTART_CHANCE
        places = torch.randint_like(places, len(text)).where(restarts, places + steps)
        for layer in net.recurrent:
            layer.forget(restarts)
