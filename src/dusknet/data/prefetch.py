"""Prefetching and background work. Threads suffice, as decoding and copying release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Job = tuple[Future[None], Callable[..., None], tuple[object, ...]]

_SHUTDOWN_SECONDS = 2


def count_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    cost: Callable[[Item], int] = lambda _: 1,
) -> Generator[Result, None, None]:
    """Like `map`, but work ahead on threads. `ahead` limits the summed `cost` of pending items."""
    pool = ThreadPoolExecutor(min(ahead, count_cores()), "dusknet-ahead")
    pending: deque[tuple[Future[Result], int]] = deque()
    total = 0
    try:
        for item in items:
            pending.append((pool.submit(work, item), cost(item)))
            total += pending[-1][1]
            while total > ahead:
                total -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead_while(
    condition: Callable[[], bool], work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """Like `map_ahead`, but once `condition()` is false, do the rest on the caller's thread."""
    rest = iter(items)
    early = (item for _, item in zip(iter(condition, False), rest, strict=False))
    yield from map_ahead(work, early, ahead)
    yield from map(work, rest)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


def read_ahead(groups: Iterator[list[Item]]) -> Generator[list[Item], None, None]:
    """Yield the groups, producing each on another thread while the previous one is in use."""
    with ThreadPoolExecutor(1, "dusknet-reader") as thread:
        upcoming = thread.submit(lambda: next(groups, None))
        while (group := upcoming.result()) is not None:
            upcoming = thread.submit(lambda: next(groups, None))
            yield group


class DaemonPool:
    """A pool of daemon threads, so that a read that hangs cannot keep Python from exiting.

    The standard pools do not suit. Python waits for a ThreadPoolExecutor's threads at exit, and
    multiprocessing's ThreadPool would stop the calling program from setting its start method.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads = [Thread(target=self._work, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[..., None], *arguments: object) -> Future[None]:
        self._jobs.put((future := Future[None](), job, arguments))
        return future

    def shutdown(self) -> None:
        deadline = monotonic() + _SHUTDOWN_SECONDS
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(deadline - monotonic())

    def _work(self) -> None:
        for future, job, arguments in iter(self._jobs.get, None):
            try:
                future.set_result(job(*arguments))
            except BaseException as error:
                future.set_exception(error)


class BackgroundWorker:
    """Runs jobs in order on one thread, and blocks the caller while too many are waiting."""

    def __init__(self, max_waiting: int) -> None:
        self._thread = ThreadPoolExecutor(1, "dusknet-background")
        self._max_waiting = max_waiting
        self._waiting: deque[Future[None]] = deque()

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        self._waiting.append(self._thread.submit(job, *arguments))
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > self._max_waiting):
            self._waiting.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        for job in self._waiting:
            job.result()
