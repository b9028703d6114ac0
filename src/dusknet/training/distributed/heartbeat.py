"""Noticing that another process has gone, even while this one waits for it on a GPU."""

import os
import sys
from datetime import timedelta
from threading import Event, Thread
from time import monotonic
from typing import Self

import torch.distributed as dist

from dusknet.errors import DusknetError

_SECONDS_BETWEEN_BEATS = 0.5
_SILENCE_SECONDS = 30
_GRACE_SECONDS = 5
_BEATS_AFTER_A_FAILURE = 4  # time for the others to meet the same error
_WELL = ""


class Heartbeat:
    """A thread in each process tells the others whether it goes on, or why it has left."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=_SILENCE_SECONDS))
        self._rank = dist.get_rank()
        self._farewell: str | None = None
        self._farewells: list[str | None] = [None] * dist.get_world_size()
        self._loss: str | None = None
        self._left = Event()
        self._thread = Thread(target=self._watch, name="dusknet-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._farewell = _WELL if error is None else str(error) or repr(error)
        self._left.set()
        self._thread.join()
        if isinstance(error, RuntimeError) and self._loss:  # a collective's, once a peer is gone
            raise DusknetError(self._loss) from error
        if isinstance(error, Exception) and self._rank and self._farewells[0] == self._farewell:
            raise SystemExit(1)  # the leader says it for all

    def _watch(self) -> None:
        self._loss = self._beat()
        if self._loss and not self._left.wait(_GRACE_SECONDS):
            # No exception reaches a thread that waits for NCCL. Checkpoints survive any death.
            print(f"dusknet: error: {self._loss}", file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self) -> str | None:
        """Until all have left, or until the run is lost. Returns why it is."""
        beats_left = _BEATS_AFTER_A_FAILURE
        while beats_left and None in self._farewells:
            due = monotonic() + _SECONDS_BETWEEN_BEATS
            try:
                dist.all_gather_object(self._farewells, self._farewell, self._group)
            except RuntimeError:
                return (
                    f"process {self._rank} stops, because another process of this run has died or "
                    "cannot be reached; the last checkpoint is whole"
                )
            beats_left -= any(self._farewells)
            if self._farewell is None:
                self._left.wait(due - monotonic())
        for rank, why in enumerate(self._farewells):
            if why and why != self._farewell:
                return f"process {self._rank} stops, because process {rank} has failed: {why}"
        return None
