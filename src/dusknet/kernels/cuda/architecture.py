"""What the kernels may use of a GPU, which DUSKNET_GPU_ARCH can limit to an older one's."""

import os
from typing import NamedTuple

from dusknet.errors import DusknetError

AMPERE, HOPPER = 80, 90
RESERVED_SHARED_BYTES = 1024  # From Ampere on, CUDA keeps this much of each block's shared memory.
# An SM's shared memory in KiB, by compute capability. Any other GPU has at least _USUAL_SHARED.
_SHARED = {75: 64, 80: 164, 86: 100, 87: 164, 89: 100, 90: 228, 100: 228, 103: 228}
_USUAL_SHARED = 100
_LIMITS = {f"sm_{capability}": capability for capability in (75, 80, 86, 89)}


class GpuInfo(NamedTuple):
    capability: int  # This is the capability whose instructions the kernels may use.
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """The shared memory of one SM."""
        return _SHARED.get(self.capability, _USUAL_SHARED) << 10


def apply_limit(gpu: GpuInfo) -> GpuInfo:
    """Return `gpu` with the capability that DUSKNET_GPU_ARCH names, if that variable is set."""
    if not (name := os.environ.get("DUSKNET_GPU_ARCH")):
        return gpu
    if name not in _LIMITS:
        raise DusknetError(f"DUSKNET_GPU_ARCH must be one of {', '.join(_LIMITS)}, not {name!r}")
    limited = gpu._replace(capability=_LIMITS[name])
    if limited.capability > gpu.capability or limited.shared_bytes > gpu.shared_bytes:
        cause = (
            f"DUSKNET_GPU_ARCH={name} needs more than this GPU has, which is sm_{gpu.capability}"
        )
        raise DusknetError(cause)
    return limited
