"""The launchers of preprocess.cu, which converts or resizes images into the network's input."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_float, c_int, c_uint, c_void_p
from functools import cache, lru_cache

import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.nvrtc import Definitions
from dusknet.kernels.cuda.structs import CUDA_TYPES, Buffer, Pixels, make_grid

_MAX_IMAGES = 64  # One launch resizes this many, since its arguments must fit in 4 KiB.
Size = tuple[int, int]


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


class _Source(Structure):
    _fields_ = (("bytes", c_void_p), ("y", _Axis), ("x", _Axis))


class _ResizeArgs(Structure):
    _fields_ = (("input", _Input), ("background", c_float), ("sources", _Source * _MAX_IMAGES))


class ImageWriter:
    """Writes images into one input buffer, whose pixels are four fp16 channels."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._device = buffer, buffer.device
        self._load_args = _LoadArgs(_Input(buffer))
        self._resize_args = [_ResizeArgs(_Input(part)) for part in buffer.split(_MAX_IMAGES)]
        self._sources = [source for args in self._resize_args for source in args.sources]
        self._get_kernel = cache(self._bind)

    def load(self, x: Tensor) -> None:
        """Copy in a float batch of the buffer's shape, from any device and with any strides."""
        is_supported = x.is_floating_point() and x.dtype in CUDA_TYPES
        x = x.to(self._device, x.dtype if is_supported else torch.float32)
        self._load_args.source = Buffer.from_tensor(x)
        self._get_kernel("load_images", x.dtype)()

    def resize(
        self, packed: Tensor, sizes: Sequence[Size], resized: Sequence[Size], background: float
    ) -> None:
        """Resize each image of the batch from its (width, height) to `resized`, and centre it.

        `packed` holds the uint8 HWC images, one straight after another.
        """
        count, channels, height, width = self._buffer.shape
        address = packed.data_ptr()
        for source, size, inner in zip(self._sources[:count], sizes, resized, strict=True):
            source.bytes = address
            source.x, source.y = _make_axes(size, inner, (width, height))
            address += size[0] * size[1] * channels
        for part, args in enumerate(self._resize_args):
            args.background = background
            self._get_kernel("resize_images", torch.float32, part)()

    def _bind(self, name: str, dtype: torch.dtype, part: int = 0) -> Callable[[], None]:
        args = self._resize_args[part] if name == "resize_images" else self._load_args
        definitions: Definitions = {"Float": CUDA_TYPES[dtype], "MAX_IMAGES": _MAX_IMAGES}
        grid = make_grid(args.input.pixels.count)
        return driver.bind(f"preprocess.cu:{name}", definitions, self._device, *grid, args)


@lru_cache
def _make_axes(size: Size, resized: Size, total: Size) -> tuple[_Axis, ...]:
    return tuple(map(_Axis, size, resized, total))
