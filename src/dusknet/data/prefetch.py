"""Prefetching and background work. Threads suffice, as decoding and copying release the GIL."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from threading import Condition, Thread
from time import monotonic
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Job = tuple[Future[None], Callable[..., None], tuple[object, ...]]

_SHUTDOWN_SECONDS = 2
_ESTIMATE_DECAY = 0.9


def count_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    on_close: Callable[[], None] = lambda: None,
) -> Generator[Result, None, None]:
    """Like `map`, but work on up to `ahead` more items on threads.

    `on_close` is called before the threads are joined, to wake any that `work` has made wait.
    """
    pool = ThreadPoolExecutor(min(ahead, count_cores()), "dusknet-ahead")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        on_close()
        pool.shutdown()


def map_ahead_within(
    max_bytes: int,
    count_bytes: Callable[[Result], int],
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
) -> Generator[Result, None, None]:
    """Like `map_ahead`, but start no work while the results would take more than `max_bytes`.

    A result's size is not known beforehand, so it is taken to be that of the largest recent one.
    """
    changed = Condition()
    held, estimate, wanted = 0.0, math.inf, 0.0  # `wanted` is the index that the caller needs next.

    def work_within(job: tuple[int, Item]) -> Result:
        nonlocal held, estimate
        with changed:
            changed.wait_for(lambda: job[0] <= wanted or held + estimate <= max_bytes)
            held += (reserved := min(estimate, max_bytes))
        result = work(job[1])
        with changed:
            held += (size := count_bytes(result)) - reserved
            estimate = size if estimate == math.inf else max(size, _ESTIMATE_DECAY * estimate)
        return result

    def advance(count: float, freed: int = 0) -> None:
        nonlocal held, wanted
        with changed:
            wanted, held = wanted + count, held - freed
            changed.notify_all()

    results = map_ahead(work_within, enumerate(items), ahead, lambda: advance(math.inf))
    with closing(results):
        for result in results:
            advance(1, count_bytes(result))
            yield result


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
    """Runs jobs, in order if it has one thread. It blocks the caller while too many are waiting."""

    def __init__(self, max_waiting: int, threads: int = 1) -> None:
        self._thread = ThreadPoolExecutor(threads, "dusknet-background")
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
