"""Detecting that another rank has failed, even while this rank is blocked in a collective."""

import os
import sys
from datetime import timedelta
from threading import Event, Thread
from time import monotonic
from typing import Self

import torch.distributed as dist

from dusknet.errors import DusknetError

_SECONDS_BETWEEN_BEATS = 0.5
_TIMEOUT_SECONDS = 30
_GRACE_SECONDS = 5
_BEATS_AFTER_A_FAILURE = 4  # Give the other ranks time to hit the same error themselves.
_SUCCESS = ""


class Heartbeat:
    """Shares each rank's status: None while running, "" on success, or else an error message."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=_TIMEOUT_SECONDS))
        self._rank = dist.get_rank()
        self._status: str | None = None
        self._statuses: list[str | None] = [None] * dist.get_world_size()
        self._failure: str | None = None
        self._exited = Event()
        self._thread = Thread(target=self._monitor, name="dusknet-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, tb: object) -> None:
        self._status = _SUCCESS if error is None else str(error) or repr(error)
        self._exited.set()
        self._thread.join()
        if isinstance(error, RuntimeError) and self._failure:  # A lost peer broke a collective.
            raise DusknetError(self._failure) from error
        if isinstance(error, Exception) and self._rank and self._statuses[0] == self._status:
            raise SystemExit(1)  # Rank 0 has the same error, and prints it for all ranks.

    def _monitor(self) -> None:
        self._failure = self._beat()
        if self._failure and not self._exited.wait(_GRACE_SECONDS):
            # The main thread may be stuck in NCCL, where no exception can reach it, so exit hard.
            # That is safe because checkpoints are written atomically.
            print(f"dusknet: error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self) -> str | None:
        """Exchange statuses until the run ends. Return an error message if another rank failed."""
        beats_left = _BEATS_AFTER_A_FAILURE
        while beats_left and None in self._statuses:
            due = monotonic() + _SECONDS_BETWEEN_BEATS
            try:
                dist.all_gather_object(self._statuses, self._status, self._group)
            except RuntimeError:
                return (
                    f"process {self._rank} stops, because another process of this run has died or "
                    "cannot be reached; the last checkpoint is whole"
                )
            beats_left -= any(self._statuses)
            if self._status is None:
                self._exited.wait(due - monotonic())
        for rank, status in enumerate(self._statuses):
            if status and status != self._status:
                return f"process {self._rank} stops, because process {rank} has failed: {status}"
        return None
