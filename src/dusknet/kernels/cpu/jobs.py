"""Describing work to Numba's kernels.

A kernel is `kernel(job, share, shares, scratch)`: it does one thread's share of the job at that
address, and may use the memory at `scratch`.
"""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self, get_type_hints

import numba
import numpy as np
from numba.core import event
from torch import Tensor

from dusknet.log import info_once

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_SIGNATURE = numba.types.voidptr, numba.intp, numba.intp, numba.intp

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(inline="always")


@cache
def _hash_sources() -> str:
    """A hash of every module that a kernel can take code or constants from."""
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def kernel(function: Callable[..., None], **options: bool) -> Any:
    # Numba discards cached code only when the kernel's own file changes, although that code holds
    # helpers and constants from other files. It names the cache's files after the function, so a
    # hash in the name gives each version of the sources its own files.
    function.__qualname__ += f"_{_hash_sources()}"
    try:
        return numba.njit(function, cache=True, error_model="numpy", **options)
    except RuntimeError:  # no folder takes the cache
        return numba.njit(function, error_model="numpy", **options)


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


@inlined
def place(where: Map, image: int, row: int, column: int) -> int:
    return image * where.image + row * where.row + column * where.column


@inlined
def share_of(items: int, share: int, shares: int) -> range:
    return range(items * share // shares, items * (share + 1) // shares)


@cache
def record_type(kind: type) -> np.dtype[Any]:
    """How a NamedTuple lies in memory."""
    if not issubclass(kind, tuple):
        return np.dtype(np.float32 if kind is float else np.intp)
    fields = [(name, record_type(each)) for name, each in get_type_hints(kind).items()]
    return np.dtype(fields, align=True)


@cache
def address_of(function: Any) -> int:
    compile_once(function, _SIGNATURE)
    return numba.types.CompileResultWAP(function.overloads[_SIGNATURE]).__wrapper_address__()


def compile_once(function: Any, signature: tuple[Any, ...]) -> None:
    with event.install_listener("numba:compile", _Announcer()):
        try:
            function.compile(signature)
        except Exception:  # unpickling a damaged cache may raise anything; this discards it
            function.recompile()
            function.compile(signature)


class _Announcer(event.Listener):
    def on_start(self, _: object) -> None:
        info_once("compiling the CPU kernels, which takes some seconds the first time")

    def on_end(self, _: object) -> None:
        pass
