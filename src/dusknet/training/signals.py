"""Handling Ctrl-C, SIGTERM and a closed terminal so that the work done so far is saved."""

import signal
from threading import current_thread, main_thread
from typing import Any, NoReturn, Self

_EXIT_CODE_BASE = 128
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class DeferredSignals:
    """Records signals so that a loop can stop when ready. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if current_thread() is not main_thread():  # Only the main thread can set signal handlers.
            return self
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def exit(self, quietly: bool) -> NoReturn:
        """Exit with the code for the first signal received, or for SIGTERM if this rank got none.

        For Ctrl-C, raise KeyboardInterrupt instead, unless `quietly` is set.
        """
        number = next(iter(self.received), signal.SIGTERM)
        if number == signal.SIGINT and not quietly:
            raise KeyboardInterrupt
        raise SystemExit(_EXIT_CODE_BASE + number)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)


class ExitOnSignal(DeferredSignals):
    """Turns the first signal into an exception at once, so that open files are closed properly."""

    def _handle(self, number: int, frame: object) -> None:
        super()._handle(number, frame)
        # Closing a terminal can send two signals, and the second must not abort the cleanup.
        if len(self.received) == 1:
            self.exit(quietly=False)
