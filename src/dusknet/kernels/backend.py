"""The interface of the inference kernels, and the choice of kernels for a device."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dusknet.devices import use_device
from dusknet.errors import DusknetError
from dusknet.formats.boxes import BoxArrays
from dusknet.kernels.buffers import Launch
from dusknet.kernels.specs import ConvSpec
from dusknet.log import warn_once

_TURING = (7, 5)
BoxSelector = Callable[
    [Tensor, Tensor, float, float, float | None], Callable[[], list[BoxArrays] | None]
]
"""Starts NMS. What it returns waits for the result, which is None if too many boxes pass."""
YoloKernel = Callable[[Tensor, Tensor, bool, Tensor, Tensor], None]
"""From a head's output, its anchors and `new_coords`, fills the boxes and the scores."""


class Unavailable(Exception):
    """Why there are no kernels."""


class FloatKernels(NamedTuple):
    resample: Callable[[Tensor, Tensor, int, tuple[int, int], int, int], Launch]
    granule: int
    """A view of a map must start at a multiple of so many channels."""
    need_margins: bool
    fewest_filters: int
    """With fewer, PyTorch is the faster unless the window is small."""


class ImageWriter(Protocol):
    def load(self, x: Tensor) -> None: ...

    def fit(self, index: int, image: Tensor, size: tuple[int, int], background: float) -> None: ...


class DetectionKernels(NamedTuple):
    """Resizing, box decoding and NMS on the device."""

    make_image_writer: Callable[[Tensor], ImageWriter]
    decode_yolo: YoloKernel
    make_box_selector: Callable[[tuple[int, ...], torch.device], BoxSelector]


class Backend(NamedTuple):
    """`ops` has the reference of each."""

    convolve: Callable[[ConvSpec, Tensor, Tensor | None, Tensor | None, Tensor | None], Launch]
    pack_bits: Callable[[Tensor, Tensor], Launch]
    pool_bits: Callable[[Tensor, Tensor, int, tuple[int, int], int], Launch]
    image_type: torch.dtype
    image_map: Callable[[tuple[int, ...], torch.device, int], Tensor]
    """A map of that type, with a margin, laid out as suits a first layer."""
    channel_multiple: Callable[[int], int]
    """What a pixel of so many output channels is padded to a multiple of."""
    floats: FloatKernels | None
    """Present where `convolve` beats PyTorch on floats too."""
    detection: DetectionKernels | None = None


def get_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Raises Unavailable."""
    if get_forced_kernels() == "plain":
        raise Unavailable("DUSKNET_KERNELS is plain")
    if device.type == "cpu" and dtype != torch.float32:
        raise Unavailable("the CPU's kernels need fp32")
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"we have no kernels for {device.type}")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _TURING:
        raise Unavailable("our kernels need a GPU of Turing's age or newer")
    try:
        return _tried_kernels(device)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"the kernels cannot be built ({summarize_error(error)})") from error


def import_backend(kind: str) -> Backend:
    return import_module(f"dusknet.kernels.{kind}.backend").BACKEND


@cache
def _tried_kernels(device: torch.device) -> Backend:
    """If the smallest kernel builds and runs, so will the others."""
    kernels = import_backend(device.type)
    x, pooled = torch.zeros(2, 1, 1, 1, 1, dtype=torch.int32, device=device)
    kernels.pool_bits(x, pooled, 1, (1, 1), 0).run()
    return kernels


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
