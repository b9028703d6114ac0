"""The interface through which the training loop reports its progress."""

from pathlib import Path

from dusknet.formats.state import RunState
from dusknet.training.history import IterationStats
from dusknet.training.job import Score, TrainJob
from dusknet.training.trainer import Trainer


class Callback:
    """Observes a run, on rank 0 only. It must not change the run, or the ranks would disagree.

    `on_train_end` is called after the last iteration or a signal. `close` runs even after an error.
    """

    def on_message(self, text: str) -> None:
        """Receive text for the user, such as what `dusknet train` has chosen or achieved."""

    def on_train_start(self, trainer: Trainer, job: TrainJob) -> None: ...
    def on_iteration(self, stats: IterationStats) -> None: ...
    def on_validation(self, name: str, score: Score, best: bool) -> None: ...
    def on_rollback(self, iteration: int, rate_factor: float) -> None: ...
    def on_checkpoint(self, path: Path) -> None: ...
    def on_train_end(self, state: RunState) -> None: ...
    def close(self) -> None: ...
