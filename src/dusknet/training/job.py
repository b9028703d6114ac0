"""What a task gives the training loop: its batches, checkpoints, validation and log line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dusknet.data.loader import Batches, LoaderConfig
from dusknet.data.shard import Shard
from dusknet.model.settings import Settings
from dusknet.training.checkpoint.writer import CheckpointWriter


class Score(Protocol):
    """The result of a validation, such as a mAP report. A higher `value` is better."""

    @property
    def value(self) -> float: ...


@dataclass(frozen=True)
class Validation:
    """Each rank calls `measure` on its shard of the images, and `combine` merges the results."""

    name: str
    """The score's name in the logs and the chart."""
    interval: int
    """The number of iterations between validations. The loop uses at least 100."""
    measure: Callable[[Shard], Any]
    """Evaluates the current weights. The result is sent between ranks, so it must be picklable."""
    combine: Callable[[list[Any]], Score]
    min_count: int = 1
    """A short run shortens `interval`, so that it has this many validations."""


@dataclass(frozen=True)
class TrainJob:
    task: str
    """The task's name. The metrics log records it, and no code branches on it."""
    log_line: str
    """A format string. It may use `IterationStats` fields, `seen`, `epochs` and `hours_left`."""
    epoch_size: int
    """The number of training examples."""
    load_batches: Callable[[LoaderConfig], Batches]
    """Yields a batch for each of `LoaderConfig.iterations`. It is called again after a rollback."""
    checkpoints: CheckpointWriter
    validation: Validation | None = None
    """Without a validation, the run has no score and saves no best weights."""
    unit: str = "images"
    """What the progress output calls the training examples."""
    loss_should_fall: bool = True
    """Whether a steep rise in the loss counts as divergence. It is False for a GAN."""
    reschedule: Callable[[int], Settings] | None = None
    """Rank 0 calls this every few iterations with the number done, for the settings from then on.

    They may have another schedule, which ends later than now and no later than it did at first.
    """
