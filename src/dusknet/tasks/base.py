"""The options, setup and checks that the training of every task shares."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dusknet.data.cache import choose_cache_bytes
from dusknet.data.loader import Batches, LoaderConfig
from dusknet.data.rng import preserve_generators
from dusknet.devices import DeviceLike, choose_dtype
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.log import log
from dusknet.model.network import Network
from dusknet.model.settings import Settings
from dusknet.tasks.distillation import Teacher
from dusknet.training.callbacks.base import Callback
from dusknet.training.callbacks.chart import Chart
from dusknet.training.callbacks.loggers import MetricsLogger, TensorBoardLogger
from dusknet.training.checkpoint.resume import ResumeOptions
from dusknet.training.distributed.group import SINGLE_PROCESS, ProcessGroup, open_process_group
from dusknet.training.job import TrainJob
from dusknet.training.loop import run_training
from dusknet.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    device: DeviceLike = None
    gpus: tuple[int, ...] = ()
    """The GPU of each process on this machine."""
    precision: str | None = None
    dialect: str | None = None
    seed: int | None = None
    clear: bool = False
    cache_mb: int | None = None
    iterations: int | None = None
    """If set, this replaces the cfg's `max_batches`."""
    tensorboard: bool = False
    chart_folder: Path = Path()
    """The folder for chart.png. The default is the working directory, as in Darknet."""


class TrainSession:
    """Loads a run's networks on this rank's device, and then runs the training loop."""

    def __init__(
        self, options: TrainOptions, group: ProcessGroup, device: torch.device, seed: int
    ) -> None:
        self.process_group, self.device = group, device
        self.options, self._seed = options, seed
        self._weights: list[Path | None] = []

    def load_network(self, cfg: StrPath, weights: StrPath | None) -> Network:
        """Load a network to train. Only rank 0 reads the weights, so only it needs the file."""
        net = Network.from_cfg(cfg, self.options.dialect)
        if self.options.iterations:
            net.settings = replace(net.settings, max_batches=self.options.iterations)
        check_batch(net)
        if self.process_group.is_rank_zero:
            net.load_start_weights(weights)
        if self.options.clear:
            net.seen = 0
        self._weights.append(None if weights is None or self.options.clear else Path(weights))
        return net.to(self.device)

    def make_trainer(self, net: Network, names: Sequence[str] = ()) -> Trainer:
        return make_trainer(net, self.options.precision, self.process_group, names)

    def train(self, trainer: Trainer, job: TrainJob, callback: Callback) -> Path:
        options = self.options
        check_iterations(trainer.net, self._weights[0])
        cache_bytes = choose_cache_bytes() if options.cache_mb is None else options.cache_mb << 20
        cache_bytes //= self.process_group.local_world_size

        def load_batches(config: LoaderConfig) -> Batches:
            return job.load_batches(config._replace(cache_bytes=cache_bytes))

        callbacks = [callback, MetricsLogger(), Chart(options.chart_folder.absolute())]
        if options.tensorboard:
            callbacks.append(TensorBoardLogger())
        start = ResumeOptions(self._weights, self._seed, seed_is_given=options.seed is not None)
        self._weights = []  # The session may go on to train another network.
        return run_training(trainer, replace(job, load_batches=load_batches), start, callbacks)


@contextmanager
def open_session(options: TrainOptions) -> Iterator[TrainSession]:
    """Open the process group and seed PyTorch. Restore the caller's random generators on exit."""
    seed = int(torch.randint(2**32, ())) if options.seed is None else options.seed
    if not 0 <= seed < 2**63:
        raise DusknetError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    with (
        open_process_group(options.device, options.gpus) as (group, device),
        preserve_generators(device),
    ):
        # Seed only the CPU, for the initial weights. A device is reseeded before each later draw.
        torch.default_generator.manual_seed(seed)
        yield TrainSession(options, group, device, seed)


def check_batch(net: Network) -> None:
    if net.settings.batch == 1:
        cause = "batch=1 is the setting for testing; to train, set batch=64 or so"
        raise net.net_section.make_error(cause, "batch")


def check_iterations(net: Network, weights: StrPath | None) -> None:
    done, end = net.seen // net.settings.batch, net.settings.max_batches
    if end == 0:
        raise net.net_section.make_error("training needs max_batches, above 0", "max_batches")
    if done >= end:
        cause = (
            f"has had {done} iterations, so max_batches={end} leaves none to take; add -clear "
            "to count from 0"
        )
        log.warning(add_location(cause, weights))


def require_single_frames(net: Network) -> None:
    """Make recurrent layers treat each image alone, because a batch's images are unrelated."""
    if net.recurrent and net.settings.time_steps > 1:
        cause = "training on sequences of frames is not supported; set time_steps=1"
        raise net.net_section.make_error(cause, "time_steps")
    net.set_time_steps(1)


def refuse_detector_augmentation(net: Network) -> None:
    """Raise if a network that trains on a classifier's crops sets an option for detectors."""
    for key in "zoom", "close_mosaic", "stretch", "mixup_prob":
        if getattr(net.settings, key) != getattr(Settings, key):
            cause = f"{key} is only for detectors; delete the line to train without it"
            raise net.net_section.make_error(cause, key)


def make_trainer(
    net: Network,
    precision: str | None,
    group: ProcessGroup = SINGLE_PROCESS,
    names: Sequence[str] = (),
) -> Trainer:
    """Make a trainer for the device that `net` is on, with the teacher that its cfg names.

    If the classes' `names` are given, the teacher's are checked against them.
    """
    teacher = None
    if net.settings.teacher:
        device = next(net.parameters()).device
        teacher = Teacher(net, _choose_target(device, choose_dtype(precision, device)), names)
    return Trainer(net, precision=precision, process_group=group, teacher=teacher)


def make_engine(trainer: Trainer) -> Engine:
    gc.collect()  # Free the previous engine, whose reference cycles keep a copy of the weights.
    return Engine(trainer.net, _choose_target(trainer.device, trainer.dtype))


def _choose_target(device: torch.device, training_dtype: torch.dtype) -> Target:
    # The CPU's inference kernels take only fp32, and are faster than PyTorch is in half precision.
    return Target(device, torch.float32 if device.type == "cpu" else training_dtype)
