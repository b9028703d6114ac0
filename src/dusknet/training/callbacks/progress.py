"""The callbacks that print progress: a bar on a terminal, and Darknet's log lines in a pipe."""

import sys
from datetime import timedelta
from pathlib import Path
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from dusknet.devices import describe_device
from dusknet.formats.results import format_map
from dusknet.log import warn_once
from dusknet.metrics.accuracy import Accuracy
from dusknet.metrics.detection import MapReport
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats
from dusknet.training.job import Score, TrainJob
from dusknet.training.trainer import Trainer

_SECONDS_BETWEEN_LINES = 15


def choose_progress(brief: bool = False) -> Callback:
    """Return a bar for a terminal. Otherwise return Darknet's log, or with `brief`, a summary."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if sys.stdout is None or getattr(sys.stdout, "closed", False):
        return Callback()
    if sys.stdout.isatty() or console.is_jupyter:
        return ProgressBar(console, names_checkpoint=not brief)
    return ProgressSummary() if brief else ProgressLog()


class _ProgressCallback(Callback):
    def on_message(self, text: str) -> None:
        _print(text)

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None:
        net, world_size = trainer.net, trainer.process_group.size
        self._job, self._net, self._batch = job, net, net.settings.batch
        size = f"{len(net.layers)} layers, {net.count_flops() / 1e9:.3f} BFLOPs"
        device = describe_device(trainer.device, trainer.dtype)
        if world_size > 1:
            device += f", in {world_size} processes"
        _print(f"Training {net.base_name} ({size}) on {job.epoch_size} {job.unit} with {device}")

    def _estimate_seconds_left(self, stats: IterationStats) -> float:
        return (self._net.settings.max_batches - stats.iteration) * stats.recent_mean_seconds

    def _describe(self, stats: IterationStats) -> str:
        others = "".join(f"{name} {loss:.3f}  " for name, loss in stats.other_losses.items())
        return (
            f"loss {stats.average_loss:.3f}  {others}rate {stats.rate:.2g}  "
            f"{self._batch / stats.recent_mean_seconds:,.0f} {self._job.unit}/s  "
            f"{timedelta(seconds=round(self._estimate_seconds_left(stats)))} left"
        )


class ProgressLog(_ProgressCallback):
    def on_iteration(self, stats: IterationStats) -> None:
        seen = stats.iteration * self._batch
        epochs, hours = seen / self._job.epoch_size, self._estimate_seconds_left(stats) / 3600
        _print(self._job.log_line.format(**vars(stats), seen=seen, epochs=epochs, hours_left=hours))

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        if isinstance(score, Accuracy):
            _print(*(f" accuracy top{k} = {value:f} " for k, value in score.by_k.items()))
        elif isinstance(score, MapReport):
            _print(*format_map(score), f" mean_average_precision ({name}) = {score.value:f} ")
            if best:
                _print("New best mAP!")

    def on_checkpoint(self, path: Path) -> None:
        _print(f"Saving weights to {path}")


class ProgressSummary(_ProgressCallback):
    """Prints a line every few seconds, and each score."""

    def __init__(self) -> None:
        self._iteration = 0
        self._printed_at = monotonic()

    def on_iteration(self, stats: IterationStats) -> None:
        self._iteration = stats.iteration
        if monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = monotonic()
            end = self._net.settings.max_batches
            _print(f"{stats.iteration:>8}: of {end}, {self._describe(stats)}")

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        _print(_format_score(self._iteration, name, score, best))


class ProgressBar(_ProgressCallback):
    def __init__(self, console: Console, names_checkpoint: bool = True) -> None:
        self._names_checkpoint = names_checkpoint
        text = TextColumn("{task.description}", markup=False)
        columns = BarColumn(None), MofNCompleteColumn(), text
        self._bar = Progress(*columns, console=console, refresh_per_second=4)
        self._iteration = 0
        self._latest_file: Path | None = None

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None:
        super().on_train_start(trainer, job)
        end = trainer.net.settings.max_batches
        self._task = self._bar.add_task("starting", total=end, completed=trainer.iteration)
        self._bar.start()

    def on_iteration(self, stats: IterationStats) -> None:
        self._iteration = stats.iteration
        end, description = self._net.settings.max_batches, self._describe(stats)
        self._bar.update(self._task, total=end, completed=stats.iteration, description=description)

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        self._bar.print(_format_score(self._iteration, name, score, best))

    def on_checkpoint(self, path: Path) -> None:
        self._latest_file = path

    def close(self) -> None:
        self._bar.stop()
        if self._latest_file and self._names_checkpoint:
            _print(f"Latest weights: {self._latest_file}")


def _format_score(iteration: int, name: str, score: Score, best: bool) -> str:
    return f"{iteration:>8}: {name} = {score.value:.2%}{'  best' if best else ''}"


def _print(*lines: str) -> None:
    """Print, but only warn of a broken pipe, so that the run still saves if Ctrl-C kills `tee`."""
    try:
        print(*lines, sep="\n", flush=True)
    except (OSError, ValueError) as error:  # Printing to a closed stdout raises ValueError.
        warn_once(f"the log cannot be written, and training goes on without it: {error}")
