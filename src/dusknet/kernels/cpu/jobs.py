"""Describing maps to Numba's kernels, and running those on PyTorch's number of threads."""

from collections.abc import Callable
from threading import Lock
from typing import Any, NamedTuple, Self

import numba
import numpy as np
import torch
from torch import Tensor

_one_at_a_time = Lock()  # Numba's fallback thread pool aborts the process if it is entered twice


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


def threaded(kernel: Callable[[Any, int], None], job: NamedTuple) -> Callable[[], None]:
    """A call of `kernel([job], threads)`, with the job as a record: `prange` takes no tuple."""
    jobs = np.array([job], _record_type(job))

    def run() -> None:
        wanted = torch.get_num_threads()
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        with _one_at_a_time:
            numba.set_num_threads(threads)
            kernel(jobs, threads)
        if torch.get_num_threads() != wanted:  # the two may share one OpenMP runtime
            torch.set_num_threads(wanted)

    return run


def _record_type(value: Any) -> np.dtype[Any]:
    if not isinstance(value, tuple):
        return np.dtype(np.float32 if isinstance(value, float) else np.intp)
    fields = [(name, _record_type(field)) for name, field in value._asdict().items()]  # type: ignore[attr-defined]
    return np.dtype(fields, align=True)
