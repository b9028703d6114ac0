"""The launchers of preprocess.cu."""

from collections.abc import Callable
from ctypes import Structure, c_float, c_int, c_uint, c_void_p
from functools import cache
from typing import Self

import torch
from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import FLOAT_TYPES, Map, Pixels, flat_grid


class _Input(Structure):
    _fields_ = (("map", Map), ("pixels", Pixels), ("channels", c_uint))

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(Map.of(x), Pixels.of(x), x.shape[1])


class _Loading(Structure):
    _fields_ = (("input", _Input), ("floats", Map))


class _Axis(Structure):
    _fields_ = (("size", c_int), ("start", c_int), ("fitted", c_int), ("scale", c_float))

    @classmethod
    def of(cls, size: int, fitted: int, whole: int) -> Self:
        return cls(size, (whole - fitted) // 2, fitted, (size - 1) / max(fitted - 1, 1))


class _Fitting(Structure):
    _fields_ = (
        *(("input", _Input), ("bytes", c_void_p)),
        *(("down", _Axis), ("across", _Axis), ("background", c_float)),
    )


class ImageWriter:
    """Fills one map that `image_map` has made."""

    def __init__(self, home: Tensor) -> None:
        self._home, self._device = home, home.device
        self._loading, self._fitting = _Loading(_Input.of(home)), _Fitting(_Input.of(home[:1]))
        self._bound = cache(self._bind)
        self._aimed: object = None

    def load(self, x: Tensor) -> None:
        """Floats of the map's shape, wherever and however they lie."""
        x = x.to(self._device, None if x.dtype in FLOAT_TYPES else torch.float32)
        self._loading.floats = Map.of(x)
        self._bound("load_images", x.dtype)()

    def fit(self, index: int, image: Tensor, size: tuple[int, int], background: float) -> None:
        """Resize contiguous (H, W, C) bytes to that width and height, centred in one image."""
        job, home = self._fitting, self._home
        job.bytes = image.data_ptr()
        if (aim := (index, image.shape, size, background)) != self._aimed:  # in a video it stays
            self._aimed, job.background = aim, background
            job.input.map.origin = home.data_ptr() + index * home.stride(0) * home.element_size()
            job.down, job.across = map(_Axis.of, image.shape, size[::-1], home.shape[2:])
        self._bound("fit_image", torch.float32)()

    def _bind(self, name: str, dtype: torch.dtype) -> Callable[[], None]:
        job = self._fitting if name == "fit_image" else self._loading
        definitions, grid = {"Float": FLOAT_TYPES[dtype]}, flat_grid(job.input.pixels.count)
        return driver.bind(f"preprocess.cu:{name}", definitions, self._device, *grid, job)
