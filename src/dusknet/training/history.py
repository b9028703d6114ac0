"""What a run has measured so far, read from the device without making it wait."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from dusknet.training.trainer import Trainer

_LOSS_SMOOTHING = 0.1
_PACE_WINDOW = 100


@dataclass(frozen=True)
class Iteration:
    number: int
    loss: float
    average_loss: float
    rate: float
    skipped_in_a_row: int
    seconds: float
    recent_seconds: float
    """The mean over the latest iterations."""
    other_losses: dict[str, float]


class History:
    def __init__(self, trainer: Trainer) -> None:
        self.losses: dict[int, float] = {}
        self.scores: dict[int, float] = {}
        self._trainer = trainer
        self._unread: deque[tuple[int, float, Tensor, torch.cuda.Event | None]] = deque()
        self._average = math.nan
        self._clock = deque([perf_counter()], _PACE_WINDOW)

    def record(self, cost: Tensor) -> None:
        """Start copying the latest step's results to the host."""
        trainer, arrived = self._trainer, None
        figures = torch.stack([cost, trainer.skipped_in_a_row, *trainer.other_costs.values()])
        if figures.is_cuda:
            figures, arrived = figures.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
            arrived.record(torch.cuda.current_stream(trainer.device))
        self._unread.append((trainer.iteration, trainer.rate, figures, arrived))

    def read(self, all_of_it: bool) -> Iterator[Iteration]:
        """The recorded iterations, less the two newest on a GPU: those keep it busy meanwhile."""
        in_flight = 2 if self._trainer.device.type == "cuda" and not all_of_it else 0
        while len(self._unread) > in_flight:
            number, rate, figures, arrived = self._unread.popleft()
            if arrived is not None:
                arrived.synchronize()
            loss, skipped, *others = figures.tolist()
            if math.isfinite(loss):
                previous = loss if math.isnan(self._average) else self._average
                self.losses[number] = self._average = previous + _LOSS_SMOOTHING * (loss - previous)
            now = perf_counter()
            seconds, recent = now - self._clock[-1], (now - self._clock[0]) / len(self._clock)
            self._clock.append(now)
            named = dict(zip(self._trainer.other_costs, others, strict=True))
            yield Iteration(number, loss, self._average, rate, int(skipped), seconds, recent, named)
