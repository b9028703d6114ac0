"""What every kind of training begins with."""

import gc
from dataclasses import dataclass, replace

import torch

from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.data.loader import Feed
from dusknet.devices import DeviceLike, choose_device
from dusknet.errors import DusknetError, StrPath, located
from dusknet.network import Network
from dusknet.notices import log
from dusknet.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    device: DeviceLike = None
    precision: str | None = None
    dialect: str | None = None
    seed: int | None = None
    clear: bool = False
    cache_mb: int | None = None
    iterations: int | None = None
    """In place of the cfg's `max_batches`."""


class Start:
    """Seeds PyTorch, and then gives the run its networks."""

    def __init__(self, options: RunOptions) -> None:
        self._options, self.device = options, choose_device(options.device)
        self._seed = int(torch.randint(2**32, ())) if options.seed is None else options.seed
        if not 0 <= self._seed < 2**63:
            raise DusknetError(f"the seed must be from 0 to 2**63 - 1, not {self._seed}")
        torch.manual_seed(self._seed)

    def network(self, cfg: StrPath, weights: StrPath | None) -> Network:
        net = Network.from_cfg(cfg, self._options.dialect)
        if self._options.iterations:
            net.settings = replace(net.settings, max_batches=self._options.iterations)
        check_batch(net)
        if weights is not None:
            net.load_weights(weights, partial=True)
        if self._options.clear:
            net.seen = 0
        return net.to(self.device)

    def feed(self, trainer: Trainer, weights: StrPath | None) -> Feed:
        """The iterations that are left, and how their batches are to come."""
        done, end = trainer.iteration, trainer.net.settings.max_batches
        check_iterations(trainer.net, weights)
        cache_bytes = None if self._options.cache_mb is None else self._options.cache_mb << 20
        return Feed(range(done + 1, end + 1), self.device, trainer.dtype, self._seed, cache_bytes)


def check_batch(net: Network) -> None:
    if net.settings.batch == 1:
        cause = "batch=1 is the setting for testing; to train, set batch=64 or so"
        raise net.net_section.error(cause, "batch")


def check_iterations(net: Network, weights: StrPath | None) -> None:
    done, end = net.seen // net.settings.batch, net.settings.max_batches
    if end == 0:
        raise net.net_section.error("training needs max_batches, above 0", "max_batches")
    if done >= end:
        cause = (
            f"has had {done} iterations, so max_batches={end} leaves none to take; add -clear "
            "to count from 0"
        )
        log.warning(located(cause, weights))


def train_on_still_images(net: Network) -> None:
    """Batches are drawn at random, so no state may pass from one image to the next."""
    if net.recurrent and net.settings.time_steps > 1:
        cause = "training on sequences of frames is not supported: each image is one time step"
        net.net_section.warn(cause, "time_steps")
    net.set_time_steps(1)


def engine_so_far(trainer: Trainer) -> Engine:
    gc.collect()  # the last engine's graphs are cyclic, and hold a copy of the weights
    return Engine(trainer.net, Target(trainer.device, trainer.dtype))
