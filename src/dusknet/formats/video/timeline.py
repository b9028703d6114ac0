"""Turning a stream's timestamps into seconds that always increase."""

import math

_LEAST_STEP = 2e-4  # This is more than one sample of the coarsest sound.
_JITTER_STEPS = 3


class Timeline:
    """Repairs timestamps that are missing, repeat, or start again where recordings were joined."""

    def __init__(self, origin: float | None, step: float, max_gap: float = math.inf) -> None:
        """Count from the timestamp `origin`, or from the first one if that is None.

        `step` is the usual time between frames. A gap over `max_gap` is a jump of the clock.
        """
        self._origin, self._step, self._max_gap = origin, step, max_gap
        self._last: float | None = None

    def place(self, timestamp: float | None) -> float:
        """Return the time of the next frame."""
        expected = 0.0 if self._last is None else self._last + self._step
        if timestamp is None:
            self._last = expected
            return expected
        if self._origin is None:
            self._origin = timestamp - expected
        time = timestamp - self._origin
        if self._last is not None:
            if not -_JITTER_STEPS * self._step < time - expected < self._max_gap:
                self._origin, time = timestamp - expected, expected
            time = max(time, self._last + _LEAST_STEP)
        self._last = time
        return time
