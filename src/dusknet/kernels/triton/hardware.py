"""Fitting persistent kernels to the GPU. Each of their programs loops over many tiles."""

from functools import cache
from typing import Any, NamedTuple

import torch

_REGISTERS, _MAX_THREAD_REGISTERS = 64 << 10, 255


class Gpu(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # One program may use this much shared memory.


# On a CPU, the kernels run in Triton's interpreter, which counts as a small Ampere GPU.
INTERPRETER = Gpu(86, 2, 99 << 10)


class Occupancy(NamedTuple):
    warps: int  # The warps of one program.
    programs: int  # The programs that run at once on a multiprocessor.

    @property
    def options(self) -> dict[str, int]:
        """The launch options, which limit the registers so that all the programs fit."""
        registers = _REGISTERS // (32 * self.warps * self.programs) // 8 * 8
        return {"num_warps": self.warps, "maxnreg": min(registers, _MAX_THREAD_REGISTERS)}

    def count_programs(self, device: torch.device) -> int:
        return self.programs * describe_gpu(device).multiprocessors


@cache
def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    if torch.version.hip:  # An AMD GPU's version number is not a CUDA compute capability.
        return Gpu(0, 0, 0)
    about: Any = torch.cuda.get_device_properties(device)
    capability = 10 * about.major + about.minor
    return Gpu(capability, about.multi_processor_count, about.shared_memory_per_block_optin)
