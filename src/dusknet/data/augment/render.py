"""Two ways from a plan to images on the device. `prepare` may run on a worker thread."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.data.augment.params import AugmentParams, Ints
from dusknet.data.cache import ImageCache, Source
from dusknet.kernels.backend import use_triton
from dusknet.kernels.buffers import round_up
from dusknet.ops.augment import render_reference

_STAGING_STEP = 16 << 20  # few distinct sizes, so that the allocators reuse their blocks
_SMALL_IMAGE_BYTES = 64 << 10
_MOST_RESIDENT_BYTES, _SHARE_OF_FREE_MEMORY = 1 << 30, 1 / 8


class Prepared(NamedTuple):
    tables: list[NDArray[Any]]
    pixels: list[Tensor]


class Renderer:
    def __init__(self, device: torch.device, channels: int) -> None:
        self._device, self._channels, self._pinned = device, channels, device.type == "cuda"

    def takes_over(self, store: ImageCache) -> bool:
        """Whether it has the store's images on the device, or can now put them there."""
        return False

    def prepare(self, plan: AugmentParams) -> Prepared:
        """The host's share of the work. The result is uploaded."""
        raise NotImplementedError

    def finish(self, plan: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


def choose_renderer(device: torch.device, channels: int) -> Renderer:
    return (DeviceRenderer if use_triton(device) else HostRenderer)(device, channels)


class HostRenderer(Renderer):
    """OpenCV draws the images."""

    def prepare(self, plan: AugmentParams) -> Prepared:
        width, height = plan.size
        shape = len(plan.truth), height, width, self._channels
        images = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pinned)
        spans = map(slice, plan.first_patch, plan.first_patch[1:])
        for image, span in zip(images.numpy(), spans, strict=True):
            image.fill(0)
            render_reference(
                [source.pixels for source in plan.sources[span]], plan.patches[span], image
            )
        return Prepared([], [images])

    def finish(self, plan: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        return uploaded[0].permute(0, 3, 1, 2).to(dtype).div_(255)


class DeviceRenderer(Renderer):
    """One kernel draws the batch. The host gathers the sources' bytes, unless all are resident."""

    def __init__(self, device: torch.device, channels: int) -> None:
        super().__init__(device, channels)
        self._resident: list[Tensor] = []
        self._decided = False

    def takes_over(self, store: ImageCache) -> bool:
        if not self._decided and (sources := store.everything()):
            self._decided = True
            self._places, size = _places(sources)
            free = torch.cuda.mem_get_info(self._device)[0] if self._pinned else np.inf
            if size <= min(_MOST_RESIDENT_BYTES, _SHARE_OF_FREE_MEMORY * free):
                pixels = _gathered(sources, torch.empty(size, dtype=torch.uint8), size)
                with suppress(torch.OutOfMemoryError):  # the process may have a cap of its own
                    self._resident = [pixels.to(self._device)]
        return bool(self._resident)

    def prepare(self, plan: AugmentParams) -> Prepared:
        patches = plan.patches.view(np.float32).reshape(len(plan.sources), -1)
        if self._resident:
            places = self._places[[source.number for source in plan.sources]]
            return Prepared([places, patches, plan.first_patch], [])
        places, size = _places(plan.sources)
        step = min(_STAGING_STEP, 1 << size.bit_length())
        room = torch.empty(round_up(size, step), dtype=torch.uint8, pin_memory=self._pinned)
        return Prepared([places, patches, plan.first_patch], [_gathered(plan.sources, room, size)])

    def finish(self, plan: AugmentParams, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        from dusknet.kernels.triton.render import render

        places, patches, first_patch, pixels, *_ = uploaded + self._resident
        width, height = plan.size
        shape = len(plan.truth), self._channels, height, width
        return render(pixels, places, patches, first_patch, shape, dtype)


def _places(sources: Sequence[Source]) -> tuple[Ints, int]:
    """Each one's offset, height and width when they lie end to end; and their bytes."""
    shapes = np.array([source.pixels.shape for source in sources], np.int64)
    sizes = shapes.prod(1)
    return np.column_stack([sizes.cumsum() - sizes, shapes[:, :2]]), int(sizes.sum())


def _gathered(sources: Sequence[Source], room: Tensor, size: int) -> Tensor:
    if size < _SMALL_IMAGE_BYTES * len(sources):  # NumPy would hand over the GIL for each one
        room.numpy().data[:size] = b"".join([source.pixels.tobytes() for source in sources])
    else:
        np.concatenate([source.pixels.reshape(-1) for source in sources], out=room.numpy()[:size])
    return room
