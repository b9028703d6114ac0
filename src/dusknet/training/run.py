"""What a task gives the loop, and how the loop tells of its progress."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from dusknet.data.loader import Batches, Feed
from dusknet.data.share import Share
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.history import Iteration
from dusknet.training.trainer import Trainer


class Score(Protocol):
    @property
    def value(self) -> float: ...


@dataclass(frozen=True)
class Scoring:
    name: str
    every: int
    measure: Callable[[Share], Any]
    """On one process's share of the images."""
    combine: Callable[[list[Any]], Score]


@dataclass(frozen=True)
class Run:
    task: Literal["detector", "classifier", "adversarial", "text"]
    examples: int
    """The images or symbols in an epoch."""
    batches: Callable[[Feed], Batches]
    checkpoints: Checkpoints
    scoring: Scoring | None = None
    chart_folder: Path = Path()


class Watcher:
    """Hears how a run goes. This one stays silent."""

    def started(self, trainer: Trainer, run: Run) -> None: ...

    def iterated(self, iteration: Iteration) -> None: ...

    def scored(self, name: str, score: Score, best: bool) -> None: ...

    def went_back(self, iteration: int, rate_factor: float) -> None: ...

    def saved(self, path: Path) -> None: ...

    def close(self) -> None: ...
