"""Warnings. They all go through the `dusknet` logger, which a program may redirect or silence."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self

log = logging.getLogger("dusknet")


_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def replace_controls(text: str) -> str:
    """Without the characters that a terminal would obey."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


@contextmanager
def silence_log() -> Iterator[None]:
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


@cache
def warn_once(message: str) -> None:
    log.warning(message)


@cache
def info_once(message: str) -> None:
    """Of something that is no fault, such as a wait."""
    log.info(message)


class WarningCounter:
    """Shows the first few warnings of each kind and counts the rest, so that none is buried."""

    SHOWN = 5

    def __init__(self, of_this_process: bool = False) -> None:
        """Of several processes, only the first is heard, except on what another alone has read."""
        self._counts: Counter[str] = Counter()
        self._extra = {"of_this_process": of_this_process}

    def warn(self, kind: str, message: str) -> None:
        """`kind` is a plural that reads well after a number, such as "missing images"."""
        self._counts[kind] += 1
        level = logging.WARNING if self._counts[kind] <= self.SHOWN else logging.DEBUG
        log.log(level, message, extra=self._extra)

    def summarize(self) -> None:
        for kind, count in self._counts.items():
            if count > self.SHOWN:
                message = f"{count} {kind} in all; the first {self.SHOWN} are named above"
                log.warning(message, extra=self._extra | {"summary": True})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.summarize()
