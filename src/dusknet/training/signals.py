"""Handling Ctrl-C, SIGTERM and a closed terminal so that the work done so far is saved."""

import signal
from threading import current_thread, main_thread
from typing import Any, NoReturn, Self

_SIGNAL_EXIT = 128
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class DeferredSignals:
    """Records signals, for a loop to act on when it is ready. A second Ctrl-C is not put off."""

    def __init__(self) -> None:
        self.heard: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _ENDINGS if current_thread() is main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def obey(self, quietly: bool) -> NoReturn:
        """The signal may have come to another process of the run."""
        number = next(iter(self.heard), signal.SIGTERM)
        if number == signal.SIGINT and not quietly:
            raise KeyboardInterrupt
        raise SystemExit(_SIGNAL_EXIT + number)

    def _hear(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.heard:
            raise KeyboardInterrupt
        self.heard.append(number)


class ExitOnSignal(DeferredSignals):
    """Turns the first signal into an exception at once, so that open files are finished."""

    def _hear(self, number: int, frame: object) -> None:
        super()._hear(number, frame)
        if len(self.heard) == 1:  # A closed terminal sends two, and cleaning up takes a moment.
            self.obey(quietly=False)
