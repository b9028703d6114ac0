"""Numba's disk cache of compiled kernels, made quicker to load from."""

from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):
    """Loads a kernel's machine code without setting up Numba's compiler.

    Numba's own cache first imports its implementations of Python, NumPy and SciPy's BLAS, which
    takes half a second. Machine code needs only the runtime that allocates arrays. If a kernel is
    not in the cache, the compiler sets itself up as usual.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
