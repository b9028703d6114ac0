"""The calling convention of the Numba kernels, and their compilation and caching.

Every kernel is called as `kernel(address, chunk, chunks, scratch)`. It reads its job, a record of
arguments, from `address`. It cuts the work into `chunks` equal pieces and does piece `chunk`.
`scratch` is the address of the calling thread's scratch memory.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, Self, get_type_hints

import numba
import numpy as np
from numba.core import event
from torch import Tensor

from dusknet.kernels.cpu.cache import KernelCache
from dusknet.log import info_once

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_SIGNATURE = numba.types.voidptr, numba.intp, numba.intp, numba.intp

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(inline="always")

fork_lock = RLock()
"""A fork waits for this lock. Hold it while Numba holds its own, which would hang the child."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock.release,
    )


@cache
def _hash_sources() -> str:
    """Hash every module that a kernel can take code or constants from."""
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def kernel(function: Callable[..., object], **options: bool) -> Any:
    # Numba's cache notices edits to the kernel's own file, but not to helpers and constants that it
    # imports. Cache files are named after the function, so put a hash of all the sources in its
    # name. Any edit then makes Numba compile afresh.
    function.__qualname__ += f"_{_hash_sources()}"
    dispatcher = numba.njit(function, error_model="numpy", **options)
    with suppress(RuntimeError):  # Numba may find no writable folder for its cache.
        dispatcher._cache = KernelCache(function)
    return dispatcher


class Buffer(NamedTuple):
    """A tensor's address (0 for no tensor), followed by its four strides in 4-byte elements.

    In a tensor of bytes, an element is a word of four channels.
    """

    address: int = 0
    image: int = 0
    channel: int = 0
    row: int = 0
    column: int = 0

    @classmethod
    def of(cls, x: Tensor | None) -> Self:
        if x is None:
            return cls()
        image, channel, row, column = x.stride()
        if x.itemsize == 1:
            image, row, column = image // 4, row // 4, column // 4
        return cls(x.data_ptr(), image, channel, row, column)


def find_address(buffer: Buffer, image: Any, row: Any, column: Any) -> Any:
    """Return a pixel's address in generated code, where the arguments hold `Value`s."""
    return buffer.address + 4 * (image * buffer.image + row * buffer.row + column * buffer.column)


@inlined
def locate(buffer: Buffer, image: int, row: int, column: int) -> int:
    """Return a pixel's offset in `buffer`, in elements."""
    return image * buffer.image + row * buffer.row + column * buffer.column


@inlined
def get_chunk(items: int, chunk: int, chunks: int) -> range:
    return range(items * chunk // chunks, items * (chunk + 1) // chunks)


@cache
def to_dtype(cls: type) -> np.dtype[Any]:
    """Return the NumPy dtype that lays out a NamedTuple class as a C struct."""
    if not issubclass(cls, tuple):
        return np.dtype(np.float32 if cls is float else np.intp)
    fields = [(name, to_dtype(each)) for name, each in get_type_hints(cls).items()]
    return np.dtype(fields, align=True)


@cache
def get_address(function: Any) -> int:
    """Return the address of a kernel's machine code, compiling the kernel if necessary."""
    compile_once(function, _SIGNATURE)
    with fork_lock:
        return numba.types.CompileResultWAP(function.overloads[_SIGNATURE]).__wrapper_address__()


def compile_once(function: Any, signature: tuple[Any, ...]) -> None:
    with fork_lock, event.install_listener("numba:compile", _CompileListener()):
        try:
            function.compile(signature)
        except Exception:  # A damaged cache can raise any error. Recompiling discards the cache.
            function.recompile()
            function.compile(signature)


class _CompileListener(event.Listener):
    def on_start(self, _: object) -> None:
        info_once("compiling the CPU kernels, which takes some seconds the first time")

    def on_end(self, _: object) -> None:
        pass
