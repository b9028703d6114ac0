"""A minimal kernel that tests whether Triton can compile and run on a device."""

import torch
import triton
import triton.language as tl

from dusknet.kernels.backend import launch


@triton.jit
def _write_one(flag: tl.tensor) -> None:
    tl.store(flag, 1)


def probe(device: torch.device) -> None:
    launch(_write_one, (1,), torch.zeros(1, dtype=torch.int32, device=device))
