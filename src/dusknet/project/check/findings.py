"""Gathering errors and warnings instead of stopping at the first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dusknet.errors import DusknetError
from dusknet.log import log


class Finding(NamedTuple):
    level: int
    """`logging`'s. DEBUG is a warning past the first few of its kind, and INFO is their count."""
    message: str


class Findings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Finding, None] = {}  # in order, and each once

    def emit(self, record: logging.LogRecord) -> None:
        level = logging.INFO if getattr(record, "summary", False) else record.levelno
        self.found[Finding(level, record.getMessage())] = None

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """The block's warnings come here and nowhere else, and so does the error that ends it."""
        before = log.handlers, log.level, log.propagate
        log.handlers, log.propagate = [self], False
        log.setLevel(logging.DEBUG)
        try:
            yield
        except DusknetError as error:
            log.error(str(error))
        finally:
            log.handlers, level, log.propagate = before
            log.setLevel(level)
