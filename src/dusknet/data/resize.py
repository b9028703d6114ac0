"""Fitting an image to the network's input as Darknet does, and boxes back to the image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from dusknet.formats.images import Pixels, convert_channels
from dusknet.model.network import Network

LETTERBOX_GREY = 0.5


@dataclass(frozen=True)
class Resize:
    """The widths and heights of the network's input, and of the image within it."""

    outer: tuple[int, int]
    inner: tuple[int, int]

    @classmethod
    def of(cls, image: tuple[int, int], network: tuple[int, int], letter_box: bool) -> Self:
        (width, height), (outer_width, outer_height) = image, network
        if not letter_box:
            return cls(network, network)
        if outer_width * height < outer_height * width:
            return cls(network, (outer_width, max(1, height * outer_width // width)))
        return cls(network, (max(1, width * outer_height // height), outer_height))

    @classmethod
    def covering(cls, image: tuple[int, int], network: tuple[int, int]) -> Self:
        """The image fills the input, and what sticks out is cut."""
        (width, height), (outer_width, outer_height) = image, network
        if outer_width * height > outer_height * width:
            return cls(network, (outer_width, height * outer_width // width))
        return cls(network, (width * outer_height // height, outer_height))

    def apply(self, image: Tensor) -> Tensor:
        """Resize a float (1, C, H, W) image: bilinear, corners aligned, no antialiasing."""
        resized = F.interpolate(image, self.inner[::-1], mode="bilinear", align_corners=True)
        if self.inner == self.outer:
            return resized
        across, down = self.outer[0] - self.inner[0], self.outer[1] - self.inner[1]
        left, top = int(across / 2), int(down / 2)
        return F.pad(resized, (left, across - left, top, down - top), value=LETTERBOX_GREY)


def check_takes_images(net: Network) -> None:
    if net.settings.channels not in (1, 3):
        raise net.net_section.error("reading images takes channels=1 or channels=3", "channels")


def as_tensor(x: Tensor | ArrayLike) -> Tensor:
    """`torch.as_tensor`, which also takes flipped, read-only and byte-swapped arrays by copying."""
    if isinstance(x, np.ndarray):
        has_plain_strides = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
        if not (has_plain_strides and x.flags.writeable and x.dtype.isnative):
            x = np.array(x, x.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(x)


def upload_image(image: Pixels, channels: int, device: torch.device) -> Tensor:
    """(H, W, channels), contiguous."""
    # For a photo, the driver's own staging is quicker than a copy into pinned memory.
    pixels = np.ascontiguousarray(convert_channels(image, channels))
    return as_tensor(pixels).to(device, non_blocking=device.type == "cuda")


def to_input(image: Pixels, channels: int, device: torch.device) -> Tensor:
    """(1, channels, H, W) from 0 to 1. The bytes travel, and become floats on the device."""
    return upload_image(image, channels, device)[None].permute(0, 3, 1, 2).float().div_(255)


def get_size(image: Tensor) -> tuple[int, int]:
    return image.shape[-1], image.shape[-2]


def unletterbox_boxes(boxes: Tensor, fits: list[Resize]) -> Tensor:
    """(N, boxes, 4) from fractions of the network's input to fractions of each image."""
    if all(fit.inner == fit.outer for fit in fits):
        return boxes
    shares = [[fit.inner[axis] / fit.outer[axis] for axis in (0, 1)] for fit in fits]
    shard = boxes.new_tensor(shares)[:, None]
    return torch.cat([(boxes[..., :2] - 0.5) / shard + 0.5, boxes[..., 2:] / shard], -1)
