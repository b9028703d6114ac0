"""Reading each iteration's loss from the device a few steps late, so that the GPU never idles."""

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
_TIMING_WINDOW = 100
_CHART_POINTS = 1000
# How much work to queue on the GPU, in forward-pass FLOPs. This is about 60 ms on an H100.
_OPERATIONS_AHEAD = 4e12
_MIN_AHEAD, _MAX_AHEAD = 2, 16


@dataclass(frozen=True)
class IterationStats:
    iteration: int
    loss: float
    average_loss: float
    rate: float
    skipped: bool
    seconds: float
    recent_mean_seconds: float
    other_losses: dict[str, float]
    state: RunState
    """The run's state, with its loss and score curves. Later iterations modify it in place."""


def count_iterations_ahead(trainer: Trainer) -> int:
    """Return how many iterations to queue, so that the GPU stays busy during a checkpoint."""
    if trainer.device.type != "cuda":
        return 0
    operations = trainer.net.count_flops() * trainer.net.settings.batch / trainer.process_group.size
    return min(max(int(_OPERATIONS_AHEAD / max(1, operations)), _MIN_AHEAD), _MAX_AHEAD)


class History:
    """A queue of each iteration's losses, averaged over the ranks so that all ranks agree."""

    def __init__(self, trainer: Trainer, state: RunState) -> None:
        self.has_begun = self.stop_requested = False
        self._trainer, self._state = trainer, state
        self._unread: deque[tuple[int, float, HostCopy]] = deque()
        self._times = deque([perf_counter()], _TIMING_WINDOW)
        self._ahead = count_iterations_ahead(trainer)
        self._stop_flag = torch.zeros((), device=trainer.device)
        self._chart_interval = -(-trainer.net.settings.max_batches // _CHART_POINTS)

    def record(self, cost: Tensor, wants_to_stop: bool) -> None:
        """Start copying the latest step's results to the host."""
        trainer, group = self._trainer, self._trainer.process_group
        self.has_begun = True
        if wants_to_stop:
            self._stop_flag.fill_(1)
            # A single process can stop at once. Several ranks wait until `read` sees the flag.
            self.stop_requested |= group.size == 1
        others = trainer.other_costs.values()
        results = torch.stack([cost, trainer.skipped_in_a_row, self._stop_flag, *others])
        self._unread.append((trainer.iteration, trainer.rate, HostCopy(group.mean(results))))

    def read(self, wait: bool) -> Iterator[IterationStats]:
        """Yield the queued results. Unless `wait` is set, the newest few stay in the queue."""
        while len(self._unread) > (0 if wait else self._ahead):
            iteration, rate, results = self._unread.popleft()
            loss, skipped, stop_flag, *others = results.wait().tolist()
            self.stop_requested |= stop_flag > 0
            now = perf_counter()
            seconds, recent = now - self._times[-1], (now - self._times[0]) / len(self._times)
            self._times.append(now)
            named = dict(zip(self._trainer.other_costs, others, strict=True))
            average = self._update_average_loss(iteration, loss)
            yield IterationStats(
                iteration, loss, average, rate, skipped > 0, seconds, recent, named, self._state
            )

    def _update_average_loss(self, iteration: int, loss: float) -> float:
        state = self._state
        if math.isfinite(loss):
            previous = loss if state.average_loss is None else state.average_loss
            state.average_loss = previous + _LOSS_SMOOTHING * (loss - previous)
            if iteration % self._chart_interval == 0:
                state.losses.append((iteration, state.average_loss))
        return math.nan if state.average_loss is None else state.average_loss
