"""A run's figures for other programs: a file of JSON lines, and TensorBoard."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic, time

from dusknet.errors import DusknetError
from dusknet.formats.files import append_lines
from dusknet.log import warn_once
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats
from dusknet.training.job import Score, TrainJob
from dusknet.training.trainer import Trainer

_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1


class MetricsLogger(Callback):
    """Writes on a thread of its own: a disk that is busy with a checkpoint answers slowly."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._written = monotonic()
        self._writer = ThreadPoolExecutor(1, "dusknet-metrics")

    def on_train_start(self, trainer: Trainer, run: TrainJob) -> None:
        self._path = run.checkpoints.folder / f"{trainer.net.base_name}_metrics.jsonl"
        self._iteration, s = trainer.iteration, trainer.net.settings
        recipe = {
            "batch": s.batch,
            "max_batches": s.max_batches,
            "processes": trainer.process_group.size,
        }
        self._add("start", version=_VERSION, task=run.task, **recipe)

    def on_iteration(self, iteration: IterationStats) -> None:
        self._iteration = iteration.number
        figures = {name: _finite(value) for name, value in _figures(iteration).items()}
        self._add("iteration", **figures, skipped=iteration.skipped)

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        self._add("score", name=name, value=score.value, best=best)

    def on_rollback(self, iteration: int, rate_factor: float) -> None:
        self._iteration = iteration
        self._add("setback", rate_factor=rate_factor)

    def close(self) -> None:
        self._flush()
        self._writer.shutdown()

    def _add(self, event: str, **fields: object) -> None:
        when = {"iteration": self._iteration, "time": round(time(), 3)}
        self._lines.append(json.dumps({"event": event} | when | fields))
        if monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self._flush()

    def _flush(self) -> None:
        if self._lines:
            self._writer.submit(_append, self._path, self._lines)
        self._lines, self._written = [], monotonic()


class TensorBoardLogger(Callback):
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise DusknetError("-tensorboard needs: pip install 'dusknet[tensorboard]'") from None
        self._open = SummaryWriter
        self._events: SummaryWriter | None = None

    def on_train_start(self, trainer: Trainer, run: TrainJob) -> None:
        self._folder = run.checkpoints.folder / f"{trainer.net.base_name}_tensorboard"
        self.on_rollback(trainer.iteration, 1)

    def on_iteration(self, iteration: IterationStats) -> None:
        self._iteration = iteration.number
        for name, value in _figures(iteration).items():
            self._add(name, value)

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        self._add(name, score.value)

    def on_rollback(self, iteration: int, rate_factor: float) -> None:
        """A new file, which tells TensorBoard to drop what the earlier ones hold from here on."""
        self.close()
        self._iteration = iteration
        self._events = self._open(str(self._folder), purge_step=iteration + 1)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _add(self, name: str, value: float) -> None:
        assert self._events is not None
        self._events.add_scalar(name, value, self._iteration)


def _figures(i: IterationStats) -> dict[str, float]:
    others = {f"{name}_loss": loss for name, loss in i.other_losses.items()}
    return {
        "loss": i.loss,
        "average_loss": i.average_loss,
        **others,
        "rate": i.rate,
        "seconds": i.seconds,
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _append(path: Path, lines: list[str]) -> None:
    try:
        append_lines(path, lines)
    except DusknetError as error:  # no reason to stop training
        warn_once(str(error))
