"""The progress of training: a bar for a person, Darknet's log for a pipe."""

import sys
from datetime import timedelta
from pathlib import Path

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


def choose_progress() -> Callback:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if sys.stdout is None or getattr(sys.stdout, "closed", False):
        return Callback()
    return ProgressBar(console) if sys.stdout.isatty() or console.is_jupyter else ProgressLog()


def _say(*lines: str) -> None:
    """Ctrl-C also ends the `tee` that reads these, and the run must live to be saved."""
    try:
        print(*lines, sep="\n", flush=True)
    except (
        OSError,
        ValueError,
    ) as error:  # A closed stream raises ValueError.
        warn_once(f"the log cannot be written, and training goes on without it: {error}")


class _Announcer(Callback):
    def on_train_start(self, trainer: Trainer, run: TrainJob) -> None:
        net = trainer.net
        self._batch, self._end = net.settings.batch, net.settings.max_batches
        self._run, self._unit = run, "symbols" if run.task == "text" else "images"
        size = f"{len(net.layers)} layers, {net.operations() / 1e9:.3f} BFLOPs"
        means = describe_device(trainer.device, trainer.dtype)
        others = f", in {trainer.process_group.size} processes" * (trainer.process_group.size > 1)
        examples = f"{run.examples} {self._unit}"
        _say(f"Training {net.base_name} ({size}) on {examples} with {means}{others}")

    def _seconds_left(self, iteration: IterationStats) -> float:
        return (self._end - iteration.number) * iteration.recent_seconds


class ProgressLog(_Announcer):
    def on_iteration(self, iteration: IterationStats) -> None:
        hours = self._seconds_left(iteration) / 3600
        _say(_iteration_line(iteration, self._run, self._batch, hours))

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        if isinstance(score, Accuracy):
            _say(*(f" accuracy top{k} = {value:f} " for k, value in score.by_k.items()))
        elif isinstance(score, MapReport):
            _say(*format_map(score), f" mean_average_precision ({name}) = {score.value:f} ")
            if best:
                _say("New best mAP!")

    def on_checkpoint(self, path: Path) -> None:
        _say(f"Saving weights to {path}")


class ProgressBar(_Announcer):
    def __init__(self, console: Console) -> None:
        figures = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            BarColumn(None), MofNCompleteColumn(), figures, console=console, refresh_per_second=4
        )
        self._number = 0
        self._latest_file: Path | None = None

    def on_train_start(self, trainer: Trainer, run: TrainJob) -> None:
        super().on_train_start(trainer, run)
        self._task = self._bar.add_task("starting", total=self._end, completed=trainer.iteration)
        self._bar.start()

    def on_iteration(self, iteration: IterationStats) -> None:
        self._number = iteration.number
        others = "".join(f"{name} {loss:.3f}  " for name, loss in iteration.other_losses.items())
        figures = (
            f"loss {iteration.average_loss:.3f}  {others}rate {iteration.rate:.2g}  "
            f"{self._batch / iteration.recent_seconds:,.0f} {self._unit}/s  "
            f"{timedelta(seconds=round(self._seconds_left(iteration)))} left"
        )
        self._bar.update(self._task, completed=iteration.number, description=figures)

    def on_validation(self, name: str, score: Score, best: bool) -> None:
        self._bar.print(f"{self._number:>8}: {name} = {score.value:.2%}{'  best' * best}")

    def on_checkpoint(self, path: Path) -> None:
        self._latest_file = path

    def close(self) -> None:
        self._bar.stop()
        if self._latest_file:
            _say(f"Latest weights: {self._latest_file}")


def _iteration_line(i: IterationStats, run: TrainJob, batch: int, hours_left: float) -> str:
    seen, pace = i.number * batch, f"{i.rate:f} rate, {i.seconds:f} seconds"
    losses, epochs = f"{i.loss:f}, {i.average_loss:f} avg", seen / run.examples
    ending = f"{pace}, {seen} images, {hours_left:f} hours left"
    match run.task:
        case "detector":
            return f" {i.number}: {losses} loss, {ending}"
        case "classifier":
            return f"{i.number}, {epochs:.3f}: {losses}, {ending}"
        case "text":
            return f"{i.number}: {losses}, {pace}, {epochs:f} epochs"
        case "adversarial":
            return f"{i.number}: gen: {losses}, adv: {i.other_losses['discriminator']:f}, {ending}"
