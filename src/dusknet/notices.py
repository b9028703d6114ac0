"""Warnings. They all go through the `dusknet` logger, which a program may redirect or silence."""

import logging
from collections import Counter
from functools import cache
from typing import Self

log = logging.getLogger("dusknet")


@cache
def warn_once(message: str) -> None:
    log.warning(message)


class Tally:
    """Shows the first few warnings of each kind and counts the rest, so that none is buried."""

    SHOWN = 5

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def warn(self, kind: str, message: str) -> None:
        """`kind` is a plural that reads well after a number, such as "missing images"."""
        self._counts[kind] += 1
        if self._counts[kind] <= self.SHOWN:
            log.warning(message)

    def summarize(self) -> None:
        for kind, count in self._counts.items():
            if count > self.SHOWN:
                log.warning(f"{count} {kind} in all; the first {self.SHOWN} are named above")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.summarize()
