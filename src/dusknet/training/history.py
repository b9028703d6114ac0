"""What a run has measured so far, read from the device without making it wait."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from dusknet.devices import HostCopy
from dusknet.formats.state import RunState
from dusknet.training.trainer import Trainer

_LOSS_SMOOTHING = 0.1
_PACE_WINDOW = 100
_CHART_POINTS = 1000
_OPERATIONS_AHEAD = 4e12  # of forward passes: about 60 ms of training on an H100
_FEWEST_AHEAD, _MOST_AHEAD = 2, 16


@dataclass(frozen=True)
class IterationStats:
    number: int
    loss: float
    average_loss: float
    rate: float
    skipped: bool
    seconds: float
    recent_seconds: float
    """The mean over the latest iterations."""
    other_losses: dict[str, float]


def count_iterations_ahead(trainer: Trainer) -> int:
    """How far the host runs ahead, so that a GPU still has work when a checkpoint delays it."""
    if trainer.device.type != "cuda":
        return 0
    operations = trainer.net.operations() * trainer.net.settings.batch / trainer.process_group.size
    return min(max(int(_OPERATIONS_AHEAD / max(1, operations)), _FEWEST_AHEAD), _MOST_AHEAD)


class History:
    """Every process reads the same figures at the same iteration, and so decides alike."""

    def __init__(self, trainer: Trainer, run_state: RunState) -> None:
        self.has_begun = self.stop_requested = False
        self._trainer, self._run_state = trainer, run_state
        self._unread: deque[tuple[int, float, HostCopy]] = deque()
        self._clock = deque([perf_counter()], _PACE_WINDOW)
        self._ahead, self._wish = (
            count_iterations_ahead(trainer),
            torch.zeros((), device=trainer.device),
        )
        self._chart_every = -(-trainer.net.settings.max_batches // _CHART_POINTS)

    def record(self, cost: Tensor, wants_to_stop: bool) -> None:
        """Start copying the latest step's results to the host."""
        trainer, self.has_begun = self._trainer, True
        if wants_to_stop:
            self._wish.fill_(1)
            self.stop_requested |= trainer.process_group.size == 1  # there is no one else to tell
        others = trainer.other_costs.values()
        figures = torch.stack([cost, trainer.skipped_in_a_row, self._wish, *others])
        self._unread.append(
            (trainer.iteration, trainer.rate, HostCopy(trainer.process_group.mean(figures)))
        )

    def read(self, all_of_it: bool) -> Iterator[IterationStats]:
        """The recorded iterations, less the newest on a GPU: those keep it busy meanwhile."""
        while len(self._unread) > (0 if all_of_it else self._ahead):
            number, rate, figures = self._unread.popleft()
            loss, skipped, wish, *others = figures.wait().tolist()
            self.stop_requested |= wish > 0
            now = perf_counter()
            seconds, recent = now - self._clock[-1], (now - self._clock[0]) / len(self._clock)
            self._clock.append(now)
            named = dict(zip(self._trainer.other_costs, others, strict=True))
            average = self._average_with(number, loss)
            yield IterationStats(number, loss, average, rate, skipped > 0, seconds, recent, named)

    def _average_with(self, number: int, loss: float) -> float:
        run_state = self._run_state
        if math.isfinite(loss):
            previous = loss if run_state.average_loss is None else run_state.average_loss
            run_state.average_loss = previous + _LOSS_SMOOTHING * (loss - previous)
            if number % self._chart_every == 0:
                run_state.losses.append((number, run_state.average_loss))
        return math.nan if run_state.average_loss is None else run_state.average_loss
