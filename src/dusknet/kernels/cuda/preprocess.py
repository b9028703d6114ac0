"""The launchers of preprocess.cu, which converts or resizes images into the network's input."""

from collections.abc import Callable
from ctypes import Structure, c_float, c_int, c_uint, c_void_p
from functools import cache

import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import FLOAT_TYPES, Buffer, Pixels, make_grid


class _Input(Structure):
    _fields_ = (("buffer", Buffer), ("pixels", Pixels), ("channels", c_uint))

    def __init__(self, x: Tensor) -> None:
        super().__init__(Buffer.from_tensor(x), Pixels(x), x.shape[1])


class _LoadArgs(Structure):
    _fields_ = (("input", _Input), ("source", Buffer))


class _Axis(Structure):
    _fields_ = (("size", c_int), ("start", c_int), ("resized", c_int), ("scale", c_float))

    def __init__(self, size: int, resized: int, total: int) -> None:
        super().__init__(size, (total - resized) // 2, resized, (size - 1) / max(resized - 1, 1))


class _ResizeArgs(Structure):
    _fields_ = (
        *(("input", _Input), ("bytes", c_void_p)),
        *(("y", _Axis), ("x", _Axis), ("background", c_float)),
    )


class ImageWriter:
    """Writes images into one input buffer, whose pixels are four fp16 channels."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._device = buffer, buffer.device
        self._load_args = _LoadArgs(_Input(buffer))
        self._resize_args = _ResizeArgs(_Input(buffer[:1]))
        self._get_kernel = cache(self._bind)
        self._geometry: object = None

    def load(self, x: Tensor) -> None:
        """Copy in a float batch of the buffer's shape, from any device and with any strides."""
        x = x.to(self._device, None if x.dtype in FLOAT_TYPES else torch.float32)
        self._load_args.source = Buffer.from_tensor(x)
        self._get_kernel("load_images", x.dtype)()

    def resize(self, index: int, image: Tensor, size: tuple[int, int], background: float) -> None:
        """Resize a contiguous uint8 HWC image to `size` (w, h), centred in batch slot `index`."""
        args, buffer = self._resize_args, self._buffer
        args.bytes = image.data_ptr()
        geometry = index, image.shape, size, background
        if geometry != self._geometry:  # Video frames share one geometry, so they skip this setup.
            self._geometry, args.background = geometry, background
            args.input.buffer.data = buffer.data_ptr() + index * buffer.stride(0) * buffer.itemsize
            args.y, args.x = map(_Axis, image.shape, size[::-1], buffer.shape[2:])
        self._get_kernel("resize_image", torch.float32)()

    def _bind(self, name: str, dtype: torch.dtype) -> Callable[[], None]:
        args = self._resize_args if name == "resize_image" else self._load_args
        definitions, grid = {"Float": FLOAT_TYPES[dtype]}, make_grid(args.input.pixels.count)
        return driver.bind(f"preprocess.cu:{name}", definitions, self._device, *grid, args)
