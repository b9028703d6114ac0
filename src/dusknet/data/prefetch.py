"""Work done ahead on threads. Decoders and large copies release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_TO_FINISH = 2


def count_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    cost: Callable[[Item], int] = lambda _: 1,
) -> Generator[Result, None, None]:
    """`map`, in order. The results made before they are asked for cost at most `ahead` in all."""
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
    pays: Callable[[], bool], work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """`map_ahead` for as long as it pays, and from then on plain `map`."""
    rest = iter(items)
    early = (item for _, item in zip(iter(pays, False), rest, strict=False))
    yield from map_ahead(work, early, ahead)
    yield from map(work, rest)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


def read_ahead(groups: Iterator[list[Item]]) -> Generator[list[Item], None, None]:
    """The groups, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "dusknet-reader") as thread:
        coming = thread.submit(lambda: next(groups, None))
        while (group := coming.result()) is not None:
            coming = thread.submit(lambda: next(groups, None))
            yield group


class DaemonPool:
    """A pool that can give up on a thread. One stuck in ThreadPoolExecutor keeps Python alive."""

    def __init__(self, threads: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[None], Callable[..., None], Any] | None] = (
            SimpleQueue()
        )
        self._threads = [Thread(target=self._work, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[..., None], *arguments: object) -> Future[None]:
        self._jobs.put((future := Future[None](), job, arguments))
        return future

    def shutdown(self) -> None:
        deadline = monotonic() + _SECONDS_TO_FINISH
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
    """Does jobs in order on another thread. It holds the caller up once too many are waiting."""

    def __init__(self, most_waiting: int) -> None:
        self._thread, self._most = ThreadPoolExecutor(1, "dusknet-behind"), most_waiting
        self._waiting: deque[Future[None]] = deque()

    def do(self, job: Callable[..., None], *arguments: object) -> None:
        self._waiting.append(self._thread.submit(job, *arguments))
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > self._most):
            self._waiting.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        for job in self._waiting:
            job.result()
