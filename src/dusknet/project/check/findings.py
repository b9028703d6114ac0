"""The results of `dusknet check`: every error and warning, and facts about the network."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dusknet.errors import DusknetError
from dusknet.log import log


class NetworkFacts(NamedTuple):
    """What the data checks need to know about the network. All are empty if the cfg is broken."""

    detects: bool | None = None
    classes: int | None = None
    size: tuple[int, int] | None = None
    anchors: Sequence[tuple[float, ...]] = ()
    """The anchors that boxes are assigned to, as (width, height) in fractions of the image."""
    unused_anchors: Sequence[tuple[float, ...]] = ()
    """The anchors that no head lists in its `mask=` option, as (width, height) in pixels."""


class Finding(NamedTuple):
    # Once a kind of warning has repeated a few times, further ones get the level DEBUG.
    # A final message with the level INFO gives their total.
    level: int
    message: str


class Findings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.items: dict[Finding, None] = {}  # The dict serves as an ordered set.

    def emit(self, record: logging.LogRecord) -> None:
        level = logging.INFO if getattr(record, "summary", False) else record.levelno
        self.items[Finding(level, record.getMessage())] = None

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record the block's warnings and any DusknetError, instead of printing or raising them."""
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
