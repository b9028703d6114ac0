"""Rendering augmented images from their parameters, with Numba or with Triton."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.data.augment.params import AugmentParams, Ints
from dusknet.data.cache import ImageCache, Source
from dusknet.kernels.backend import RenderKernel, Unavailable, get_backend, use_triton
from dusknet.kernels.buffers import round_up
from dusknet.log import info_once
from dusknet.ops.augment import render_reference

_STAGING_STEP = 16 << 20  # Round buffer sizes up to this, so that allocations can be reused.
_SMALL_IMAGE_BYTES = 64 << 10
_MAX_RESIDENT_BYTES = 1 << 30
_FRACTION_OF_FREE_MEMORY = 1 / 8


Prepared = tuple[list[NDArray[Any]], list[Tensor]]
"""The small arrays and the pixel buffers to upload."""


class Renderer:
    def __init__(self, device: torch.device, channels: int) -> None:
        self._device, self._channels = device, channels
        self._is_cuda = device.type == "cuda"

    def try_make_resident(self, cache: ImageCache) -> bool:
        """Copy the cached data set to the device if it fits. Return whether it is there."""
        return False

    def prepare(self, params: AugmentParams) -> Prepared:
        """Do the host's part of the rendering. A worker thread may call this method."""
        raise NotImplementedError

    def finish(self, params: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Return the batch of images. `uploaded` is the result of `prepare`, now on the device."""
        raise NotImplementedError


def choose_renderer(device: torch.device, channels: int) -> Renderer:
    return (DeviceRenderer if use_triton(device) else HostRenderer)(device, channels)


class HostRenderer(Renderer):
    def __init__(self, device: torch.device, channels: int) -> None:
        super().__init__(device, channels)
        self._render: RenderKernel = render_reference
        try:
            self._render = get_backend(torch.device("cpu"), torch.float32).render or self._render
        except Unavailable as reason:
            info_once(f"PyTorch augments the images, which is slower: {reason}")

    def prepare(self, params: AugmentParams) -> Prepared:
        width, height = params.size
        shape = len(params.truth), height, width, self._channels
        images = torch.empty(shape, dtype=torch.uint8, pin_memory=self._is_cuda)
        spans = map(slice, params.first_patch, params.first_patch[1:])
        for image, span in zip(images.numpy(), spans, strict=True):
            image.fill(round(255 * params.background))
            sources = [source.pixels for source in params.sources[span]]
            self._render(sources, params.patches[span], image)
        return [], [images]

    def finish(self, params: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        return uploaded[0].permute(0, 3, 1, 2).to(dtype).div_(255)


class DeviceRenderer(Renderer):
    """Renders with a Triton kernel. A small data set is uploaded once, and any other per batch."""

    def __init__(self, device: torch.device, channels: int) -> None:
        super().__init__(device, channels)
        self._resident: list[Tensor] = []
        self._decided = False

    def try_make_resident(self, cache: ImageCache) -> bool:
        if not self._decided and (sources := cache.get_all()):
            self._decided = True
            self._layout, size = _lay_out(sources)
            free = torch.cuda.mem_get_info(self._device)[0] if self._is_cuda else np.inf
            if size <= min(_MAX_RESIDENT_BYTES, _FRACTION_OF_FREE_MEMORY * free):
                pixels = _gather(sources, torch.empty(size, dtype=torch.uint8), size)
                with suppress(torch.OutOfMemoryError):  # The process may have a memory cap.
                    self._resident = [pixels.to(self._device)]
        return bool(self._resident)

    def prepare(self, params: AugmentParams) -> Prepared:
        patches = params.patches.view(np.float32).reshape(len(params.sources), -1)
        if self._resident:
            layout = self._layout[[source.number for source in params.sources]]
            return [layout, patches, params.first_patch], []
        layout, size = _lay_out(params.sources)
        step = min(_STAGING_STEP, 1 << size.bit_length())
        buffer = torch.empty(round_up(size, step), dtype=torch.uint8, pin_memory=self._is_cuda)
        return [layout, patches, params.first_patch], [_gather(params.sources, buffer, size)]

    def finish(self, params: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        from dusknet.kernels.triton.render import render

        layout, patches, first_patch, pixels, *_ = uploaded + self._resident
        width, height = params.size
        shape = len(params.truth), self._channels, height, width
        return render(pixels, layout, patches, first_patch, params.background, shape, dtype)


def _lay_out(sources: Sequence[Source]) -> tuple[Ints, int]:
    """Return each source's (offset, height, width) in one flat buffer, and the buffer's size."""
    shapes = np.array([source.pixels.shape for source in sources], np.int64)
    sizes = shapes.prod(1)
    return np.column_stack([sizes.cumsum() - sizes, shapes[:, :2]]), int(sizes.sum())


def _gather(sources: Sequence[Source], buffer: Tensor, size: int) -> Tensor:
    # Join small images as bytes, because np.concatenate would release the GIL for each one.
    if size < _SMALL_IMAGE_BYTES * len(sources):
        buffer.numpy().data[:size] = b"".join([source.pixels.tobytes() for source in sources])
    else:
        np.concatenate([source.pixels.reshape(-1) for source in sources], out=buffer.numpy()[:size])
    return buffer
