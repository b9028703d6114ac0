"""Workarounds for forking and spin-waiting in GNU OpenMP, PyTorch's thread pool on Linux."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from time import monotonic, process_time, sleep
from typing import Any

import psutil
import torch

# ctypes also searches a library's dependencies, so this finds the OpenMP that PyTorch uses.
_RUNTIME: Any = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" else None
_OMP_PAUSE_SOFT = 1
_SECONDS_BETWEEN_CHECKS = 0.25
_CHECKS_TO_RECOVER = 4
_CONTENDED_FRACTION = 0.25  # Contention means losing more than this fraction of one core's time.


def release_thread_pool() -> None:
    """End the calling thread's OpenMP workers. The next parallel operation starts new ones.

    Call this before a fork, or the child waits for ever for workers that it did not inherit.
    """
    if hasattr(_RUNTIME, "omp_pause_resource_all"):
        _RUNTIME.omp_pause_resource_all(_OMP_PAUSE_SOFT)


class SpinLimiter:
    """Makes OpenMP's threads sleep instead of spin while other processes compete for the cores.

    A thread that has finished its part of an operation spins for milliseconds. That is fastest on
    an idle machine, but on a busy one it holds the core that the unfinished thread needs.

    GOMP_SPINCOUNT cannot be changed after PyTorch is imported, so lowering it would slow the whole
    program, even on an idle machine. However, OpenMP almost stops spinning while it has more
    threads than there are cores. So this class keeps extra, idle threads alive while the contention
    lasts. The work is divided as before, so results do not change.
    """

    def __init__(self) -> None:
        self._checked_at, self._contention = monotonic(), _measure_contention()
        self._limit_until = 0.0

    def update(self) -> None:
        """Limit spinning if the cores are busy. The limit expires, so call this at every step."""
        now = monotonic()
        elapsed = now - self._checked_at
        if elapsed < _SECONDS_BETWEEN_CHECKS or not hasattr(_RUNTIME, "GOMP_parallel"):
            return
        contention, threads = _measure_contention(), torch.get_num_threads()
        # Contention needs two signs: our threads waited for a core, and other processes ran. Our
        # own data loader can cause the first, and processes on spare cores can cause the second.
        growth = min(new - old for new, old in zip(contention, self._contention, strict=True))
        if threads > 1 and growth > _CONTENDED_FRACTION * elapsed:
            is_limited = now < self._limit_until
            self._limit_until = now + _CHECKS_TO_RECOVER * elapsed
            if not is_limited:
                Thread(target=self._park, args=[threads], name="dusknet-spin", daemon=True).start()
        self._checked_at, self._contention = now, contention

    def _park(self, working_threads: int) -> None:
        _start_idle_threads(working_threads)
        while (remaining := self._limit_until - monotonic()) > 0:
            sleep(remaining)  # OpenMP keeps the extra threads until this thread ends.


@contextmanager
def limit_spinning() -> Iterator[None]:
    """Make OpenMP's threads sleep as `SpinLimiter` does, for work whose own threads compete."""
    done, threads = Event(), torch.get_num_threads()

    def park() -> None:
        _start_idle_threads(threads)
        done.wait()

    if threads > 1 and hasattr(_RUNTIME, "GOMP_parallel"):
        Thread(target=park, name="dusknet-spin", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _start_idle_threads(working_threads: int) -> None:
    spare_cores = max(0, len(os.sched_getaffinity(0)) - working_threads)
    # Run a harmless C function on enough new threads that OpenMP has more threads than cores.
    # That takes spare_cores + 2, because OpenMP does not count the calling thread.
    _RUNTIME.GOMP_parallel(_RUNTIME.omp_get_thread_num, None, spare_cores + 2, 0)


def _measure_contention() -> tuple[float, float]:
    """Return (seconds that our threads waited for a core, CPU seconds of other processes)."""
    with suppress(OSError):  # A sandbox may hide /proc.
        if sys.platform == "linux":
            return _seconds_waited_for_cores(), _seconds_used_by_others()
    return 0, 0


def _seconds_used_by_others() -> float:
    """Return the CPU time of other processes on our cores, counted from an arbitrary start."""
    usable = os.sched_getaffinity(0)
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in usable]
    # Derive busy time from idle time, which Linux measures exactly instead of by sampling.
    unused = sum(times.idle + times.iowait + times.steal for times in cores)
    return len(cores) * monotonic() - unused - process_time()


def _seconds_waited_for_cores() -> float:
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError, IndexError):  # The thread may have ended.
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
