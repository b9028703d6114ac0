"""The inference kernels of each device, behind one interface."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dusknet.formats.found import BoxArrays
from dusknet.kernels.filters import ConvSpec
from dusknet.kernels.maps import Launch
from dusknet.kernels.support import get_forced_kernels, summarize_error

_TURING = (7, 5)

BoxSelector = Callable[[Tensor, Tensor, float, float, float | None], Callable[[], list[BoxArrays]]]
"""Starts `ops.best_boxes`. What it returns waits for the result: none if too many boxes pass."""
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


class InferenceKernels(NamedTuple):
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
    image_writer: Callable[[Tensor], ImageWriter] | None = None
    decode_yolo: YoloKernel | None = None
    box_selector: Callable[[tuple[int, ...], torch.device], BoxSelector] | None = None


def inference_kernels(device: torch.device, dtype: torch.dtype) -> InferenceKernels:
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


def kernels_of(kind: str) -> InferenceKernels:
    return import_module(f"dusknet.kernels.{kind}.inference").KERNELS


@cache
def _tried_kernels(device: torch.device) -> InferenceKernels:
    """If the smallest kernel builds and runs, so will the others."""
    kernels = kernels_of(device.type)
    x, pooled = torch.zeros(2, 1, 1, 1, 1, dtype=torch.int32, device=device)
    kernels.pool_bits(x, pooled, 1, (1, 1), 0).run()
    return kernels
