"""Prefetching and background work. Threads suffice, as decoding and copying release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from threading import Condition, Lock, Thread
from time import monotonic
from typing import Generic, NamedTuple, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Job = tuple[Future[None], Callable[..., None], tuple[object, ...]]

_SHUTDOWN_SECONDS = 2
_ESTIMATE_DECAY = 0.9


def count_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """Like `map`, but work on up to `ahead` more items on threads."""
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


class _Failure(NamedTuple):
    error: BaseException


class Prefetcher(Generic[Item, Result]):
    """Iterates over `work(item)` for each item, working ahead on all cores within a memory budget.

    A result's size is not known beforehand, so it is taken to be that of the largest recent one.
    This uses no futures, because at thousands of items a second they hold the GIL for too long.
    """

    def __init__(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        count_bytes: Callable[[Result], int],
        max_items: int,
        max_bytes: int,
    ) -> None:
        self._work, self._items, self._count_bytes = work, items, count_bytes
        self._max_items, self._max_bytes = max_items, max_bytes
        self._has_room, self._has_result = Condition(lock := Lock()), Condition(lock)
        self._results: dict[int, tuple[Result | _Failure, int]] = {}
        self._started = self._taken = self._held_bytes = 0
        self._estimate: int | None = None
        self._end = len(items)

    def __iter__(self) -> Generator[Result, None, None]:
        pool = DaemonPool(threads := min(count_cores(), len(self._items)), "dusknet-ahead")
        try:
            for _ in range(threads):
                pool.submit(self._work_ahead)
            for _ in self._items:
                yield self._take()
        finally:
            with self._has_room:
                self._end = 0
                self._has_room.notify_all()
            pool.shutdown()

    def _take(self) -> Result:
        with self._has_result:
            while self._taken not in self._results:
                self._has_result.wait()
            result, size = self._results.pop(self._taken)
            self._taken += 1
            self._held_bytes -= size
            self._has_room.notify()
        if isinstance(result, _Failure):
            raise result.error
        return result

    def _work_ahead(self) -> None:
        while True:
            with self._has_room:
                self._has_room.wait_for(self._can_go_on)
                if (index := self._started) >= self._end:
                    return
                self._started += 1
                self._held_bytes += (reserved := self._get_estimate())
                if self._can_go_on():
                    self._has_room.notify()
            result: Result | _Failure
            try:
                size = self._count_bytes(result := self._work(self._items[index]))
            except BaseException as error:
                result, size = _Failure(error), 0
            with self._has_result:
                self._results[index] = result, size
                self._held_bytes += size - reserved
                self._estimate = max(size, int(_ESTIMATE_DECAY * (self._estimate or 0)))
                if index == self._taken:
                    self._has_result.notify()
            del result

    def _can_go_on(self) -> bool:
        ahead = self._started - self._taken
        fits = self._held_bytes + self._get_estimate() <= self._max_bytes
        return self._started >= self._end or not ahead or (fits and ahead < self._max_items)

    def _get_estimate(self) -> int:
        return self._max_bytes if self._estimate is None else self._estimate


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
