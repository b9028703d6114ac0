"""What a task gives the loop, and how the loop tells of its progress."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from dusknet.data.loader import Batches, LoaderConfig
from dusknet.data.shard import Shard
from dusknet.training.checkpoint.writer import CheckpointWriter


class Score(Protocol):
    @property
    def value(self) -> float: ...


@dataclass(frozen=True)
class Validation:
    name: str
    every: int
    measure: Callable[[Shard], Any]
    """On one process's share of the images."""
    combine: Callable[[list[Any]], Score]


@dataclass(frozen=True)
class TrainJob:
    task: Literal["detector", "classifier", "adversarial", "text"]
    examples: int
    """The images or symbols in an epoch."""
    batches: Callable[[LoaderConfig], Batches]
    checkpoints: CheckpointWriter
    validation: Validation | None = None
    chart_folder: Path = Path()
