"""Telling a run that has gone wrong, and how it is to go on."""

import math
from dataclasses import replace

from dusknet.formats.state import RunState
from dusknet.log import log
from dusknet.model.network import Network
from dusknet.training.history import IterationStats

_HOPELESS_ITERATIONS = 30  # well past what halving the loss scale can need
_EXPLOSION = 10
_HARMLESS_LOSS = 20  # a warm restart may well multiply a loss that is near zero
_MOST_SETBACKS = 4


class Diverged(Exception):
    """Its text is the symptom."""


class DivergenceMonitor:
    def __init__(self, run_state: RunState, loss_should_fall: bool) -> None:
        self._run_state, self._loss_should_fall = run_state, loss_should_fall
        self._bad_in_a_row, self._has_begun = 0, False

    def is_sound(self, latest: IterationStats, is_last: bool) -> bool:
        """Whether the weights are worth keeping. Raises Diverged once there is no hope for them."""
        lowest = self._run_state.lowest_loss
        limit = math.inf
        if self._loss_should_fall and lowest is not None:
            limit = max(_EXPLOSION * lowest, _HARMLESS_LOSS)
        is_first, self._has_begun = not self._has_begun, True
        if is_first and limit < latest.loss < math.inf:  # a run resumed with another cfg or data
            self._run_state.lowest_loss = self._run_state.average_loss = latest.loss
            return True
        sound = math.isfinite(latest.loss) and latest.loss <= limit
        if sound and (lowest is None or latest.average_loss < lowest):
            self._run_state.lowest_loss = latest.average_loss
        self._bad_in_a_row = 0 if sound and not latest.skipped else self._bad_in_a_row + 1
        if not sound and (is_last or self._bad_in_a_row >= _HOPELESS_ITERATIONS):
            raise Diverged(f"the loss has risen to {latest.loss:.3g}")
        if self._bad_in_a_row >= _HOPELESS_ITERATIONS:
            raise Diverged(f"{_HOPELESS_ITERATIONS} gradients in a row were not finite")
        return sound


def get_rate_factor(run_state: RunState) -> float:
    return 0.5**run_state.rollbacks


def count_rollback(
    net: Network, symptom: Diverged, now: RunState, good: RunState, to: int
) -> RunState:
    """The course from that good state on. Raises if there have been tries enough."""
    what = f"training diverged by iteration {net.seen // net.settings.batch}: {symptom}"
    if now.rollbacks >= _MOST_SETBACKS:
        raise net.net_section.error(
            f"{what}, even at 1/{2**now.rollbacks} of the rate. Lower "
            f"learning_rate={net.settings.learning_rate:g} or raise burn_in; earlier checkpoints "
            "are untouched",
            "learning_rate",
        )
    run_state = replace(good.copy(), rollbacks=now.rollbacks + 1, best_score=now.best_score)
    log.warning(f"{what}; going back to iteration {to}, at 1/{2**run_state.rollbacks} of the rate")
    return run_state
