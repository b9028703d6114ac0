"""Warnings, which all go through the `dusknet` logger so that a program can redirect them."""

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
    """Replace the control characters that a terminal would act on."""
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
    log.info(message)


class WarningCounter:
    """A log that shows the first few warnings of each category, and only counts the rest."""

    SHOWN = 5

    def __init__(self, all_ranks: bool = False) -> None:
        """Set `all_ranks` to show warnings from every distributed rank, not just rank 0."""
        self._counts: Counter[str] = Counter()
        self._extra = {"all_ranks": all_ranks}

    def warn(self, category: str, message: str) -> None:
        """Log or count a warning. `category` is a plural noun, such as "missing images"."""
        self._counts[category] += 1
        level = logging.WARNING if self._counts[category] <= self.SHOWN else logging.DEBUG
        log.log(level, message, extra=self._extra)

    def summarize(self) -> None:
        for category, count in self._counts.items():
            if count > self.SHOWN:
                message = f"{count} {category} in all; the first {self.SHOWN} are named above"
                log.warning(message, extra=self._extra | {"summary": True})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.summarize()
