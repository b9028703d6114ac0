"""Describing maps to Numba's kernels, and running those on PyTorch's number of threads."""

import os
from collections.abc import Callable
from threading import Lock
from typing import Any, NamedTuple, Self

import numba
import numpy as np
import torch
from torch import Tensor

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")


class _Pool:
    """Numba's threads. Its fallback pool aborts if it is entered twice, and OpenMP after a fork."""

    turn, size = Lock(), numba.config.NUMBA_NUM_THREADS

    @classmethod
    def abandon(cls) -> None:
        cls.turn, cls.size = Lock(), 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Pool.abandon)


class Map(NamedTuple):
    """An address, which is 0 for a map that is absent, and the strides."""

    origin: int = 0
    image: int = 0
    channel: int = 0
    row: int = 0
    column: int = 0

    @classmethod
    def of(cls, x: Tensor | None) -> Self:
        return cls() if x is None else cls(x.data_ptr(), *x.stride())


@numba.njit(inline="always")
def place(where: Map, image: int, row: int, column: int) -> int:
    return image * where.image + row * where.row + column * where.column


def threaded(kernel: Any, job: NamedTuple) -> Callable[[], None]:
    """A call of `kernel([job], threads)`, which must keep out of `prange` if that is 1.

    The job is passed as a record, because `prange` takes no tuple.
    """
    jobs = np.array([job], _record_type(job))

    def run() -> None:
        wanted = torch.get_num_threads()
        threads = min(wanted, _Pool.size)
        with _Pool.turn:
            if not kernel.overloads:
                _compile(kernel, jobs)
            numba.set_num_threads(threads)
            kernel(jobs, threads)
        if torch.get_num_threads() != wanted:  # the two may share one OpenMP runtime
            torch.set_num_threads(wanted)

    return run


def _compile(kernel: Any, jobs: object) -> None:
    signature = numba.typeof(jobs), numba.int64
    try:
        kernel.compile(signature)
    except Exception:  # unpickling a damaged cache may raise anything; this discards it
        kernel.recompile()
        kernel.compile(signature)


def _record_type(value: Any) -> np.dtype[Any]:
    if not isinstance(value, tuple):
        return np.dtype(np.float32 if isinstance(value, float) else np.intp)
    fields = [(name, _record_type(field)) for name, field in value._asdict().items()]  # type: ignore[attr-defined]
    return np.dtype(fields, align=True)
