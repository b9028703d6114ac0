"""Estimating how many iterations a run can take before its time is up."""

from collections import deque
from statistics import median
from time import perf_counter

# Saving the results takes about this long, on top of the last validation.
_SECONDS_TO_FINISH = 3.0
# Estimates that differ by less than this fraction count as equal, so that the schedule is steady.
_TOLERANCE = 0.01
_PACES_KEPT = 25
_MIN_PAUSE_SECONDS = 0.5


class TimeLimit:
    """Extrapolates a run's pace to a deadline. The clock starts when this object is made."""

    def __init__(self) -> None:
        self._started = perf_counter()
        self._previous: tuple[int, float] | None = None
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        self._validation_seconds = 0.0

    def estimate_last_iteration(self, done: int, planned: int, seconds_allowed: float) -> int:
        """Record that `done` iterations are finished, and return the last one that fits."""
        previous, now = self._previous, perf_counter()
        self._previous = done, now
        # The first iterations include one-time setup, and a rollback counts backwards.
        if previous is None or done <= previous[0]:
            return planned
        iterations, seconds = done - previous[0], now - previous[1]
        self._paces.append(seconds / iterations)
        pace = median(self._paces)
        # A long pause was a validation, and the run will end with another one.
        if (pause := seconds - iterations * pace) > max(iterations * pace, _MIN_PAUSE_SECONDS):
            self._validation_seconds = pause
        reserved = self._validation_seconds + _SECONDS_TO_FINISH
        seconds_left = self._started + seconds_allowed - reserved - now
        last = done + max(1, int(seconds_left / pace))
        return planned if abs(last - planned) < _TOLERANCE * planned else last
