"""The callbacks that log a run's metrics for other programs: as JSON lines, and to TensorBoard."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic, time

from dusknet.errors import DusknetError
from dusknet.formats.writing import append_lines
from dusknet.log import warn_once
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats
from dusknet.training.job import Score, TrainJob
from dusknet.training.trainer import Trainer

_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1


class MetricsLogger(Callback):
    """Writes BASE_metrics.jsonl on a background thread, so that a busy disk delays no step."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._written_at = monotonic()
        self._writer = ThreadPoolExecutor(1, "dusknet-metrics")

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None:
        self._path = job.checkpoints.files.folder / f"{trainer.net.base_name}_metrics.jsonl"
        self._iteration, settings = trainer.iteration, trainer.net.settings
        recipe = {"task": job.task, "batch": settings.batch, "max_batches": settings.max_batches}
        self._add("start", version=_VERSION, **recipe, processes=trainer.process_group.size)

    def on_iteration(self, stats: IterationStats) -> None:
        self._iteration = stats.iteration
        metrics = {k: v if math.isfinite(v) else None for k, v in _collect_metrics(stats).items()}
        self._add("iteration", **metrics, skipped=stats.skipped)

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
        if monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._flush()

    def _flush(self) -> None:
        if self._lines:
            self._writer.submit(_append, self._path, self._lines)
        self._lines, self._written_at = [], monotonic()


class TensorBoardLogger(Callback):
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise DusknetError("-tensorboard needs: pip install 'dusknet[tensorboard]'") from None
        self._make_writer = SummaryWriter
        self._events: SummaryWriter | None = None

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None:
        self._folder = job.checkpoints.files.folder / f"{trainer.net.base_name}_tensorboard"
        self.on_rollback(trainer.iteration, 1)

    def on_iteration(self, stats: IterationStats) -> None:
        self._iteration = stats.iteration
        for name, value in _collect_metrics(stats).items():
            self._add(name, value)

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        self._add(name, score.value)

    def on_rollback(self, iteration: int, rate_factor: float) -> None:
        """Start a new event file, which tells TensorBoard to drop the steps after `iteration`."""
        self.close()
        self._iteration = iteration
        self._events = self._make_writer(str(self._folder), purge_step=iteration + 1)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _add(self, name: str, value: float) -> None:
        assert self._events is not None
        self._events.add_scalar(name, value, self._iteration)


def _collect_metrics(stats: IterationStats) -> dict[str, float]:
    losses = {"loss": stats.loss, "average_loss": stats.average_loss}
    losses |= {f"{name}_loss": loss for name, loss in stats.other_losses.items()}
    return losses | {"rate": stats.rate, "seconds": stats.seconds}


def _append(path: Path, lines: list[str]) -> None:
    try:
        append_lines(path, lines)
    except DusknetError as error:  # A gap in the log is no reason to stop training.
        warn_once(str(error))
