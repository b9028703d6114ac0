"""Time a long run against bare steps, to measure the loop's overhead, and track its memory."""

from argparse import ArgumentParser
from collections import deque
from contextlib import chdir, closing
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import psutil
import torch

from dusknet.api.train import train_with_callback
from dusknet.data.loader import LoaderConfig
from dusknet.devices import HostCopy
from dusknet.tasks.base import TrainOptions
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats, count_iterations_ahead
from dusknet.training.job import TrainJob
from dusknet.training.trainer import Trainer

_WARM_UP = 200
_SAMPLES = 10
_MIB = 2**20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--iterations", type=int, default=10000)
    parser.add_argument("--bare", type=int, default=600, help="iterations, before and after")


class _Monitor(Callback):
    def __init__(self, iterations: int) -> None:
        self.seconds: list[float] = []
        self._every = iterations // _SAMPLES

    def on_iteration(self, stats: IterationStats) -> None:
        self.seconds.append(stats.seconds)
        if stats.iteration % self._every == 0:
            host, gpu = psutil.Process().memory_info().rss, torch.cuda.memory_reserved()
            print(
                f"{stats.iteration:7}: {1000 * mean(self.seconds[-self._every :]):.3f} ms, "
                f"{host / _MIB:.0f} MiB resident, {gpu / _MIB:.0f} MiB on the GPU",
                flush=True,
            )


def measure(data: Path, cfg: Path, iterations: int, bare: int) -> None:
    """Bare steps have the loader, but no gradient clipping, history, snapshots or files."""
    data, cfg = data.resolve(), cfg.resolve()
    options, monitor = TrainOptions(seed=0, iterations=iterations), _Monitor(iterations)
    bare_seconds: list[float] = []

    def run_bare() -> None:
        def loop(trainer: Trainer, job: TrainJob, *_: object) -> None:
            bare_seconds.append(_time_bare_steps(trainer, job, bare))

        with patch("dusknet.tasks.base.run_training", loop):
            train_with_callback(data, cfg, None, options, False, Callback())

    with TemporaryDirectory() as folder, chdir(folder):
        run_bare()
        train_with_callback(data, cfg, None, options, False, monitor)
        run_bare()
    full = mean(monitor.seconds[_WARM_UP:])
    print(
        f"bare: {1000 * bare_seconds[0]:.3f} and {1000 * bare_seconds[1]:.3f} ms; full loop: "
        f"{1000 * full:.3f} ms; the loop takes {1 - mean(bare_seconds) / full:.1%}"
    )


def _time_bare_steps(trainer: Trainer, job: TrainJob, iterations: int) -> float:
    config = LoaderConfig(
        range(1, _WARM_UP + iterations + 1), trainer.device, trainer.dtype, seed=0
    )
    one = torch.ones((), device=trainer.device)
    costs, times = deque[HostCopy](), []
    ahead = count_iterations_ahead(trainer)
    no_clipping = patch.object(trainer._scaler, "compute_scale", lambda _: one)
    with no_clipping, closing(job.load_batches(config)) as batches:
        for batch in batches:
            costs.append(HostCopy(trainer.step(*batch)))
            if len(costs) > ahead:
                costs.popleft().wait()
                times.append(perf_counter())
    return (times[-1] - times[_WARM_UP]) / (len(times) - 1 - _WARM_UP)
