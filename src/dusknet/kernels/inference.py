"""The inference kernels of each device, behind one interface."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from dusknet.kernels.filters import Filters
from dusknet.kernels.maps import Launch
from dusknet.kernels.support import first_line, forced_kernels

_TURING = (7, 5)


class Unavailable(Exception):
    """Why there are no binary kernels."""


class InferenceKernels(NamedTuple):
    """ops/signs.py says what each computes."""

    convolve: Callable[[Filters, Tensor, Tensor | None, Tensor | None, Tensor | None], Launch]
    pack_signs: Callable[[Tensor, Tensor], Launch]
    pool_signs: Callable[[Tensor, Tensor, int, tuple[int, int], int], Launch]
    float_type: torch.dtype
    """What `convolve` needs its input to be, if that is not signs."""
    image_map: Callable[[tuple[int, ...], torch.device, int], Tensor]
    """A map of that type, with a margin, laid out as suits a first layer."""
    channel_multiple: Callable[[int], int]
    """What a pixel of so many output channels is padded to a multiple of."""
    resample: Callable[[Tensor, Tensor, int, tuple[int, int], int, int], Launch] | None
    """Present where `convolve` beats PyTorch on floats too."""


def inference_kernels(device: torch.device, dtype: torch.dtype) -> InferenceKernels:
    """Raises Unavailable."""
    if forced_kernels() == "plain":
        raise Unavailable("DUSKNET_KERNELS is plain")
    if device.type == "cpu" and dtype != torch.float32:
        raise Unavailable("the CPU's kernels need fp32")
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"there are no binary kernels for {device.type}")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _TURING:
        raise Unavailable("this GPU has no 1-bit tensor cores")
    try:
        return _tried_kernels(device)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"the kernels cannot be built ({first_line(error)})") from error


def kernels_of(kind: str) -> InferenceKernels:
    convolution = import_module(f"dusknet.kernels.{kind}.convolution")
    signs = import_module(f"dusknet.kernels.{kind}.signs")
    return InferenceKernels(
        convolution.convolve,
        signs.pack_signs,
        signs.pool_signs,
        convolution.FLOAT_TYPE,
        convolution.image_map,
        convolution.channel_multiple,
        convolution.RESAMPLE,
    )


@cache
def _tried_kernels(device: torch.device) -> InferenceKernels:
    """If the smallest kernel builds and runs, so will the others."""
    kernels = kernels_of(device.type)
    x, pooled = torch.zeros(2, 1, 1, 1, 1, dtype=torch.int32, device=device)
    kernels.pool_signs(x, pooled, 1, (1, 1), 0).run()
    return kernels
