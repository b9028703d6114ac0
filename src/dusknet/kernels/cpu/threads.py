"""Running kernels on PyTorch's number of threads, with no Python between them.

Each job is cut into a few shares a thread. A thread does its own and then any that are left of the
others', and goes on to the next job once all are done. So it never waits for a thread to arrive,
and a slow core holds up no more than one share.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, Self

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from dusknet.kernels.buffers import allocate
from dusknet.kernels.cpu.jobs import address_of, compile_once, helper, kernel, record_type
from dusknet.kernels.cpu.vectors import add_atomically, invoke, read_atomically

SCRATCH_BYTES = 6 << 20
_MOST_SHARES_A_THREAD = 4
_LINE = 8  # counters to a cache line
_SPINS_BEFORE_YIELDING = 20_000
_SYSTEM: Any = getattr(ctypes, "windll", None)
_YIELD = _SYSTEM.kernel32.SwitchToThread if _SYSTEM else ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value


class _Pool:
    """Numba's threads. Its fallback pool aborts if it is entered twice, and OpenMP after a fork."""

    turn, size = Lock(), numba.config.NUMBA_NUM_THREADS
    scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    @classmethod
    def abandon(cls) -> None:
        cls.turn, cls.size = Lock(), 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Pool.abandon)


class _Call(NamedTuple):
    kernel: Any
    job: NDArray[Any]
    parts: int
    """How many shares the job divides into at no cost."""


class Calls:
    """Kernels with their jobs, to be run in order."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self._calls, self._table = calls, np.empty((0, 3), np.intp)

    @classmethod
    def of(cls, function: Any, job: NamedTuple, parts: int) -> Self:
        return cls([_Call(function, np.array([job], record_type(type(job))), parts)])

    def __add__(self, later: Self) -> Self:
        return type(self)([*self._calls, *later._calls])

    def __call__(self) -> None:
        wanted = torch.get_num_threads()
        threads = min(wanted, _Pool.size)
        with _Pool.turn:
            if len(self._table) < len(self._calls):
                rows = [(address_of(c.kernel), c.job.ctypes.data, c.parts) for c in self._calls]
                self._table = np.array(rows, np.intp)
            if not _run.overloads:
                _start_threads()
                compile_once(_run, (numba.typeof(self._table), *[numba.intp] * 4))
            if len(_Pool.scratch) < threads * SCRATCH_BYTES:
                _Pool.scratch = allocate(threads * SCRATCH_BYTES, torch.uint8, torch.device("cpu"))
            counters = np.zeros((len(self._table), threads + 1, _LINE), np.intp)
            numba.set_num_threads(threads)
            _run(
                self._table, threads, counters.ctypes.data, _Pool.scratch.data_ptr(), _YIELD_ADDRESS
            )
        if torch.get_num_threads() != wanted:  # the two may share one OpenMP runtime
            torch.set_num_threads(wanted)


def _start_threads() -> None:
    """Choose Numba's threading layer, unless the user or the host program has done so.

    OpenMP is preferred, because other threads would compete with PyTorch's as they spin. On macOS
    it comes last: Numba can load another libomp than PyTorch's, and two in one process crash.
    """
    order = ["tbb", "workqueue", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
    usual = numba.config.THREADING_LAYER_PRIORITY
    numba.config.THREADING_LAYER_PRIORITY = order
    try:
        numba.get_num_threads()
    finally:
        numba.config.THREADING_LAYER_PRIORITY = usual


@partial(kernel, parallel=True, nogil=True)
def _run(table: NDArray[np.intp], threads: int, counters: int, scratch: int, relax: int) -> None:
    if threads == 1:
        _work(table, 0, 1, counters, scratch, relax)
    else:
        for thread in numba.prange(threads):
            _work(table, np.intp(thread), threads, counters, scratch, relax)


@helper
def _work(
    table: NDArray[np.intp], thread: int, threads: int, counters: int, scratch: int, relax: int
) -> None:
    for step in range(len(table)):
        each = min(max(table[step, 2] // threads, 1), _MOST_SHARES_A_THREAD if threads > 1 else 1)
        done = counters + 8 * _LINE * step * (threads + 1)
        for turn in range(threads):
            owner = (thread + turn) % threads
            for _ in range(each):
                taken = add_atomically(done + 8 * _LINE * (1 + owner), 1)
                if taken >= each:
                    break
                share, room = owner * each + taken, scratch + thread * SCRATCH_BYTES
                invoke(table[step, 0], table[step, 1], share, threads * each, room)
                add_atomically(done, 1)
        spins = 0
        while read_atomically(done) < threads * each:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                invoke(relax, 0, 0, 0, 0)
