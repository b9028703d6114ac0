"""Estimating how many iterations a run can take before its time is up."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter

# Saving the results takes about this long, on top of the last validation.
_SECONDS_TO_FINISH = 3.0
# Estimates that differ by less than this fraction count as equal, so that the schedule is steady.
# The same fraction of the time is kept in reserve, because the run may then end that much later.
_TOLERANCE = 0.01
_PACES_KEPT = 25
# Training gets at least this fraction of the time, however long a download or the labels took.
_MIN_TRAINING_FRACTION = 0.5


class TimeLimit:
    """Extrapolates a run's pace to a deadline. The clock starts when this object is made."""

    def __init__(self) -> None:
        self._started = perf_counter()
        self._previous: tuple[int, float] | None = None
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        self._validation_seconds = 0.0

    @contextmanager
    def time_validation(self) -> Iterator[None]:
        """Measure a validation, so that time is kept for the one that ends the run."""
        start = perf_counter()
        yield
        self._validation_seconds = perf_counter() - start

    def estimate_last_iteration(self, done: int, planned: int, seconds_allowed: float) -> int:
        """Record that `done` iterations are finished, and return the last one that fits."""
        previous, now = self._previous, perf_counter()
        self._previous = done, now
        if previous is None:
            longest_setup = (1 - _MIN_TRAINING_FRACTION) * seconds_allowed
            self._started = max(self._started, now - longest_setup)
        # The first iterations include one-time setup, and a rollback counts backwards.
        if previous is None or done <= previous[0]:
            return planned
        self._paces.append((now - previous[1]) / (done - previous[0]))
        pace = median(self._paces)  # The median ignores pauses, such as those for validation.
        reserved = self._validation_seconds + _SECONDS_TO_FINISH + _TOLERANCE * seconds_allowed
        seconds_left = self._started + seconds_allowed - reserved - now
        last = done + max(1, int(seconds_left / pace))
        return planned if abs(last - planned) < _TOLERANCE * planned else last
