"""Training on a text, with backpropagation through `time_steps` symbols."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dusknet.data.chance import RngStream, make_rng
from dusknet.data.loader import Batches, LoaderConfig
from dusknet.data.uploader import Uploader
from dusknet.devices import use_device
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes
from dusknet.formats.tokens import bytes_as_symbols, read_tokenized
from dusknet.network import Network
from dusknet.tasks.starting import TrainOptions, open_session
from dusknet.tasks.text.model import count_symbols, to_one_hot
from dusknet.training.checkpoints import CheckpointWriter
from dusknet.training.run import Callback, TrainJob

_RESTART_CHANCE = 1 / 64
_ITERATIONS_TO_FORGET = 2000  # the chance that a stream lasts so long is 2e-14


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
