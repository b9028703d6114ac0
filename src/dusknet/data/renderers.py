"""Two ways from a plan to images on the device. `prepare` runs on a worker thread."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dusknet.data.plan import Plan
from dusknet.kernels.support import use_triton
from dusknet.ops.render import render_plain

_STAGING_STEP = 16 << 20  # few distinct sizes, so that the allocators reuse their blocks


class Renderer(Protocol):
    def prepare(self, plan: Plan) -> list[Tensor]:
        """The host's share of the work. The result is uploaded."""

    def finish(self, plan: Plan, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor: ...


def choose_renderer(device: torch.device, channels: int) -> Renderer:
    kind = DeviceRenderer if use_triton(device) else HostRenderer
    return kind(channels, pinned=device.type == "cuda")


class _Staging:
    def __init__(self, channels: int, pinned: bool) -> None:
        self._channels, self._pinned = channels, pinned


class HostRenderer(_Staging):
    """OpenCV draws the images."""

    def prepare(self, plan: Plan) -> list[Tensor]:
        width, height = plan.size
        shape = len(plan.truth), height, width, self._channels
        images = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pinned)
        spans = map(slice, plan.first_patch, plan.first_patch[1:])
        for image, span in zip(images.numpy(), spans, strict=True):
            image.fill(0)
            render_plain(
                [source.pixels for source in plan.sources[span]], plan.patches[span], image
            )
        return [images]

    def finish(self, plan: Plan, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        return uploaded[0].permute(0, 3, 1, 2).to(dtype).div_(255)


class DeviceRenderer(_Staging):
    """The host only gathers the sources' bytes, and one kernel draws the batch."""

    def prepare(self, plan: Plan) -> list[Tensor]:
        images = [source.pixels for source in plan.sources]
        offsets = np.cumsum([0, *(image.size for image in images)])
        step = min(_STAGING_STEP, 1 << int(offsets[-1]).bit_length())
        room = -(-int(offsets[-1]) // step) * step
        pixels = torch.empty(room, dtype=torch.uint8, pin_memory=self._pinned)
        np.concatenate([image.reshape(-1) for image in images], out=pixels.numpy()[: offsets[-1]])
        sources = np.column_stack([offsets[:-1], [image.shape[:2] for image in images]])
        patches = plan.patches.view(np.float32).reshape(len(images), -1)
        return [pixels, *map(torch.from_numpy, (sources, patches, plan.first_patch))]

    def finish(self, plan: Plan, uploaded: list[Tensor], dtype: torch.dtype) -> Tensor:
        from dusknet.kernels.triton.render import render

        pixels, sources, patches, first_patch = uploaded
        width, height = plan.size
        shape = len(plan.truth), self._channels, height, width
        return render(pixels, sources, patches, first_patch, shape, dtype)
