"""The training loop."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import torch
from torch import Tensor

from dusknet.data.loader import Batches
from dusknet.training.chart import Chart
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.divergence import diverged
from dusknet.training.history import History, Iteration
from dusknet.training.trainer import Trainer

_HOPELESS_SKIPS = 30  # well past what halving the loss scale can need
_FEWEST_ITERATIONS_BETWEEN_SCORES = 100


class Score(Protocol):
    @property
    def value(self) -> float: ...


@dataclass(frozen=True)
class Scoring:
    name: str
    every: int
    measure: Callable[[], Score]


@dataclass(frozen=True)
class Run:
    task: Literal["detector", "classifier", "adversarial", "text"]
    examples: int
    """The images or symbols in an epoch."""
    checkpoints: Checkpoints
    scoring: Scoring | None = None


class Watcher:
    """Hears how a run goes. This one stays silent."""

    def started(self, trainer: Trainer, run: Run) -> None: ...

    def iterated(self, iteration: Iteration) -> None: ...

    def scored(self, name: str, score: Score, best: bool) -> None: ...

    def saved(self, path: Path) -> None: ...

    def close(self) -> None: ...


def run_training(trainer: Trainer, batches: Batches, run: Run, watcher: Watcher) -> Path:
    """Train on every batch, and return the path of the final weights."""
    net, settings = trainer.net, trainer.net.settings
    checkpoints, scoring = run.checkpoints, run.scoring
    history = History(trainer)
    chart = Chart(net, history, scoring.name if scoring else None)
    score_every = max(scoring.every, _FEWEST_ITERATIONS_BETWEEN_SCORES) if scoring else math.inf
    next_score = max(trainer.iteration + score_every, settings.burn_in)

    def save(tags: list[str]) -> None:
        for path in checkpoints.save(tags):
            watcher.saved(path)

    final = False
    with closing(watcher), closing(batches), closing(checkpoints):
        watcher.started(trainer, run)
        for images, truth in batches:
            history.record(_step(trainer, images, truth))
            now = trainer.iteration
            final = now == settings.max_batches
            tags = checkpoints.due(now) + ["final"] * final
            score_due, chart_due = now >= next_score or final, chart.due(now)

            for latest in history.read(all_of_it=bool(tags) or score_due or chart_due):
                watcher.iterated(latest)
                if latest.skipped_in_a_row >= _HOPELESS_SKIPS:
                    raise diverged(net, f"{_HOPELESS_SKIPS} gradients in a row were not finite")
                if (
                    latest.number == now
                    and latest.skipped_in_a_row
                    and not math.isfinite(latest.loss)
                ):
                    # Finite weights that overflow must not replace a good checkpoint either.
                    if final:
                        raise diverged(net, "the loss is not finite")
                    tags, score_due = [], False

            if tags:  # before scoring, which may fail
                save(tags)
            if scoring and score_due:
                score = scoring.measure()
                best = score.value >= max(history.scores.values(), default=0)
                history.scores[now], next_score = score.value, now + score_every
                watcher.scored(scoring.name, score, best)
                if best:
                    save(["best"])
            if chart_due:
                chart.save()
        if not final:  # the weights had no iterations left
            save(["final"])
    return checkpoints.path("final")


def _step(trainer: Trainer, images: Tensor, truth: Tensor) -> Tensor:
    try:
        return trainer.step(images, truth)
    except torch.OutOfMemoryError:
        settings = trainer.net.settings
        raise trainer.net.net_section.error(
            f"the GPU is out of memory at {images.shape[3]} x {images.shape[2]}: raise "
            f"subdivisions={settings.subdivisions}, or lower width and height",
            "subdivisions",
        ) from None
