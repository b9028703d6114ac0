"""Running a sequence of kernels on as many threads as PyTorch uses, with no Python between them.

Each job is cut into a few chunks per thread. A thread runs its own chunks, steals any that other
threads have not started, and moves to the next job once all chunks are done. A thread that starts
late therefore delays no other, and a slow core delays only the chunk that it is running.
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
from dusknet.kernels.cpu.jobs import compile_once, fork_lock, get_address, helper, kernel, to_dtype
from dusknet.kernels.cpu.vectors import add_atomically, invoke, read_atomically

SCRATCH_BYTES = 6 << 20
KERNEL_SCRATCH_BYTES = 5 << 20  # The most that one kernel may use. A chain's buffers get the rest.
_MAX_CHUNKS_PER_THREAD = 16
_PRODUCTS_PER_CHUNK = 1 << 20  # A core takes about ten microseconds for this many.
_LINE = 8  # The number of 8-byte counters in a cache line.
_SPINS_BEFORE_YIELDING = 20_000
_SYSTEM: Any = getattr(ctypes, "windll", None)
_YIELD = _SYSTEM.kernel32.SwitchToThread if _SYSTEM else ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value


class _Pool:
    """Guards Numba's thread pool, which may abort if used concurrently or in a forked process."""

    lock = Lock()
    size = numba.config.NUMBA_NUM_THREADS
    scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    @classmethod
    def disable(cls) -> None:
        cls.lock, cls.size = Lock(), 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Pool.disable)


def count_parts(products: int, most: int) -> int:
    """Return how many chunks a job is worth, which takes as long as `products` multiplications."""
    return min(products // _PRODUCTS_PER_CHUNK, most)


class _Call(NamedTuple):
    kernel: Any
    job: NDArray[Any]
    parts: int  # The most chunks that the job should be cut into.


class Calls:
    """A sequence of kernels with their arguments, run in order. `a + b` joins two sequences."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self._calls, self._table = calls, np.empty((0, 3), np.intp)

    @classmethod
    def of(cls, function: Any, job: NamedTuple, parts: int) -> Self:
        return cls([_Call(function, np.array([job], to_dtype(type(job))), parts)])

    def __add__(self, later: Self) -> Self:
        return type(self)([*self._calls, *later._calls])

    def __call__(self) -> None:
        wanted = torch.get_num_threads()
        threads = min(wanted, _Pool.size)
        with _Pool.lock:
            if len(self._table) < len(self._calls):
                rows = [(get_address(c.kernel), c.job.ctypes.data, c.parts) for c in self._calls]
                self._table = np.array(rows, np.intp)
            if not _run.overloads:
                with fork_lock:  # `typeof` imports a module, whose lock would hang a child too.
                    _start_threads()
                    compile_once(_run, (numba.typeof(self._table), *[numba.intp] * 4))
            if len(_Pool.scratch) < threads * SCRATCH_BYTES:
                _Pool.scratch = allocate(threads * SCRATCH_BYTES, torch.uint8, torch.device("cpu"))
            counters = np.zeros((len(self._table), threads + 1, _LINE), np.intp)
            with fork_lock:
                numba.set_num_threads(threads)
            scratch = _Pool.scratch.data_ptr()
            _run(self._table, threads, counters.ctypes.data, scratch, _YIELD_ADDRESS)
        # Numba also changes PyTorch's thread count if the two share an OpenMP library. Restore it.
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)


def _start_threads() -> None:
    """Choose Numba's threading layer, unless the user or the host program has done so.

    OpenMP is preferred, because a separate pool would compete with PyTorch's spinning threads.
    On macOS it comes last, because Numba may load a second copy of libomp, which would crash.
    """
    order = ["tbb", "workqueue", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
    previous = numba.config.THREADING_LAYER_PRIORITY
    numba.config.THREADING_LAYER_PRIORITY = order
    try:
        numba.get_num_threads()
    finally:
        numba.config.THREADING_LAYER_PRIORITY = previous


@partial(kernel, parallel=True, nogil=True)
def _run(table: NDArray[np.intp], threads: int, counters: int, scratch: int, yielder: int) -> None:
    if threads == 1:
        _work(table, 0, 1, counters, scratch, yielder)
    else:
        for thread in numba.prange(threads):
            _work(table, np.intp(thread), threads, counters, scratch, yielder)


@helper
def _work(
    table: NDArray[np.intp], thread: int, threads: int, counters: int, scratch: int, yielder: int
) -> None:
    # A row of `table` is (kernel address, job address, maximum number of chunks). For each row,
    # `counters` holds the number of finished chunks, then how many of each thread's are taken.
    for step in range(len(table)):
        each = min(max(table[step, 2] // threads, 1), _MAX_CHUNKS_PER_THREAD if threads > 1 else 1)
        done = counters + 8 * _LINE * step * (threads + 1)
        for turn in range(threads):
            owner, finished = (thread + turn) % threads, 0
            for _ in range(each):
                taken = add_atomically(done + 8 * _LINE * (1 + owner), 1)
                if taken >= each:
                    break
                chunk = owner * each + taken
                own_scratch = scratch + thread * SCRATCH_BYTES
                invoke(table[step, 0], table[step, 1], chunk, threads * each, own_scratch)
                finished += 1
            if finished:
                add_atomically(done, finished)
        spins = 0
        while read_atomically(done) < threads * each:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                invoke(yielder, 0, 0, 0, 0)
