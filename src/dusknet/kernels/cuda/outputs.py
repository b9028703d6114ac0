"""The launcher of outputs.cu, which copies all of a network's heads out of its buffers at once."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_uint, c_void_p

import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import Divisor, make_grid

_MAX_OUTPUTS, _VALUES_PER_THREAD = 4, 4


class _Copy(Structure):
    _fields_ = (
        *(("source", c_void_p), ("to", c_void_p), ("channels", Divisor)),
        *((name, c_uint) for name in ("padding", "count", "first_block")),
    )


class _CopyArgs(Structure):
    _fields_ = (("copies", _Copy * _MAX_OUTPUTS),)


def make_output_copier(outputs: Sequence[Tensor]) -> Callable[[], list[Tensor]] | None:
    """Return a function that copies these tensors, or None if they are not buffers of fp32."""
    if len(outputs) > _MAX_OUTPUTS or not all(map(_is_fp32_buffer, outputs)):
        return None
    args, total = _CopyArgs(), 0
    slots = args.copies[: len(outputs)]
    for slot, x in zip(slots, outputs, strict=True):
        slot.source, slot.channels, slot.count = x.data_ptr(), Divisor(x.shape[1]), x.numel()
        slot.padding, slot.first_block = x.stride(3) - x.shape[1], total
        blocks, threads = make_grid(-(-x.numel() // _VALUES_PER_THREAD))
        total += blocks
    config = {"MAX_OUTPUTS": _MAX_OUTPUTS}, outputs[0].device, total, threads, args
    launch = driver.bind("outputs.cu:copy_outputs", *config)

    def copy() -> list[Tensor]:
        results = [torch.empty_like(x, memory_format=torch.channels_last) for x in outputs]
        for slot, result in zip(slots, results, strict=True):
            slot.to = result.data_ptr()
        launch()
        return results

    return copy


def _is_fp32_buffer(x: Tensor) -> bool:
    """Whether `x` is channels-last with evenly spaced pixels, and suits 32-bit indices."""
    if x.dim() != 4:
        return False
    (images, _, height, width), pixel = x.shape, x.stride(3)
    is_even = (
        x.stride() == (height * width * pixel, 1, width * pixel, pixel) and pixel >= x.shape[1]
    )
    return x.dtype == torch.float32 and is_even and images * x.stride(0) < 2**31
