"""Whether the Triton kernels can run, and launching them."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dusknet.devices import use_device
from dusknet.errors import DusknetError
from dusknet.notices import warn_once


def use_triton(device: torch.device) -> bool:
    """True on a GPU where Triton works, unless DUSKNET_KERNELS says `plain` or `triton`."""
    if forced := get_forced_kernels():
        return forced == "triton"
    return device.type != "cpu" and _triton_works(device)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """Launch a Triton kernel on the device of its first argument.

    `kernel[grid](...)` alone would run on the current device, wherever the tensors are.
    """
    with use_device(first.device):
        kernel[grid](first, *rest, **options)


def get_forced_kernels() -> str | None:
    forced = os.environ.get("DUSKNET_KERNELS")
    if forced and forced not in ("plain", "triton"):
        raise DusknetError(f"DUSKNET_KERNELS must be plain or triton, not {forced!r}")
    return forced


def summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@cache
def _triton_works(device: torch.device) -> bool:
    reason = _obstacle(device)
    if reason:
        warn_once(f"using plain PyTorch, which is slower than dusknet's kernels: {reason}")
    return not reason


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"Triton does not run on {device.type}"
    try:
        from dusknet.kernels.triton.probe import probe

        probe(device)
    except ImportError:
        return "Triton is not installed"
    except Exception as error:  # no C compiler, an old card, a broken cache: each raises its own
        return f"Triton cannot build kernels here ({summarize_error(error)})"
    return None
