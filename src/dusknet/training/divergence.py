"""Detecting divergence, and lowering the learning rate after it. `loop.py` does the rollback."""

import math
from dataclasses import replace

from dusknet.formats.state import RunState
from dusknet.log import log
from dusknet.model.network import Network
from dusknet.training.history import IterationStats

_MAX_BAD_IN_A_ROW = 30  # Far more steps than fp16 skips while its loss scale settles.
_EXPLOSION_FACTOR = 10
# A loss under this limit never counts as exploded. A tiny loss can grow tenfold in a healthy run,
# such as when SGDR restarts the learning rate.
_HARMLESS_LOSS = 20
_MAX_ROLLBACKS = 4


class Diverged(Exception):
    """Training has diverged. The message names the symptom."""


class DivergenceMonitor:
    def __init__(self, state: RunState, loss_should_fall: bool) -> None:
        self._state, self._loss_should_fall = state, loss_should_fall
        self._bad_in_a_row, self._has_begun = 0, False

    def check(self, stats: IterationStats, is_last: bool) -> bool:
        """Return whether the loss is finite and not too high. Raise `Diverged` to roll back."""
        lowest = self._state.lowest_loss
        limit = math.inf
        if self._loss_should_fall and lowest is not None:
            limit = max(_EXPLOSION_FACTOR * lowest, _HARMLESS_LOSS)
        is_first, self._has_begun = not self._has_begun, True
        # A high first loss after resuming suggests a new cfg or new data, so make it the baseline.
        if is_first and limit < stats.loss < math.inf:
            self._state.lowest_loss = self._state.average_loss = stats.loss
            return True
        healthy = math.isfinite(stats.loss) and stats.loss <= limit
        if healthy and (lowest is None or stats.average_loss < lowest):
            self._state.lowest_loss = stats.average_loss
        self._bad_in_a_row = 0 if healthy and not stats.skipped else self._bad_in_a_row + 1
        if not healthy and (is_last or self._bad_in_a_row >= _MAX_BAD_IN_A_ROW):
            raise Diverged(f"the loss has risen to {stats.loss:.3g}")
        if self._bad_in_a_row >= _MAX_BAD_IN_A_ROW:
            raise Diverged(f"{_MAX_BAD_IN_A_ROW} gradients in a row were not finite")
        return healthy


def get_rate_factor(state: RunState) -> float:
    return 0.5**state.rollbacks


def count_rollback(
    net: Network, symptom: Diverged, current: RunState, healthy: RunState, iteration: int
) -> RunState:
    """Return the `healthy` state with one more rollback counted, or raise after too many."""
    what = f"training diverged by iteration {net.seen // net.settings.batch}: {symptom}"
    if current.rollbacks >= _MAX_ROLLBACKS:
        raise net.net_section.make_error(
            f"{what}, even at 1/{2**current.rollbacks} of the rate. Lower "
            f"learning_rate={net.settings.learning_rate:g} or raise burn_in; earlier checkpoints "
            "are untouched",
            "learning_rate",
        )
    rollbacks = current.rollbacks + 1
    log.warning(f"{what}; rolling back to iteration {iteration}, at 1/{2**rollbacks} of the rate")
    return replace(healthy.copy(), rollbacks=rollbacks, best_score=current.best_score)
