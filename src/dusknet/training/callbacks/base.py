"""The interface through which the training loop reports its progress."""

from pathlib import Path

from dusknet.training.history import IterationStats
from dusknet.training.job import Score, TrainJob
from dusknet.training.trainer import Trainer


class Callback:
    """Hears how a run goes. This one stays silent."""

    def on_train_start(self, trainer: Trainer, run: TrainJob) -> None: ...

    def on_iteration(self, iteration: IterationStats) -> None: ...

    def on_validation(self, name: str, score: Score, best: bool) -> None: ...

    def on_rollback(self, iteration: int, rate_factor: float) -> None: ...

    def on_checkpoint(self, path: Path) -> None: ...

    def close(self) -> None: ...
