"""Resizing an image to the network's input as Darknet does, and mapping boxes back again."""

from collections.abc import Sequence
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
    """`outer` is the network input's (width, height), and `inner` is the resized image's."""

    outer: tuple[int, int]
    inner: tuple[int, int]

    @classmethod
    def from_sizes(cls, image: tuple[int, int], network: tuple[int, int], letter_box: bool) -> Self:
        """Stretch the image to the input or, with `letter_box`, keep its aspect ratio and pad."""
        (width, height), (outer_width, outer_height) = image, network
        if not letter_box:
            return cls(network, network)
        if outer_width * height < outer_height * width:
            return cls(network, (outer_width, max(1, height * outer_width // width)))
        return cls(network, (max(1, width * outer_height // height), outer_height))

    @classmethod
    def cover(cls, image: tuple[int, int], network: tuple[int, int]) -> Self:
        """Keep the image's aspect ratio, scale it to cover the input, and crop the excess."""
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
        raise net.net_section.make_error(
            "reading images takes channels=1 or channels=3", "channels"
        )


def as_tensor(x: Tensor | ArrayLike) -> Tensor:
    """Like `torch.as_tensor`, but also accept flipped, read-only and byte-swapped NumPy arrays."""
    if isinstance(x, np.ndarray):
        has_valid_strides = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
        if not (has_valid_strides and x.flags.writeable and x.dtype.isnative):
            x = np.array(x, x.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(x)


def upload_image(image: Pixels, channels: int, device: torch.device) -> Tensor:
    """Copy an image to the device, as a contiguous (H, W, channels) tensor of bytes."""
    # Do not pin the memory. For one photo, the driver copies unpinned memory more quickly.
    pixels = np.ascontiguousarray(convert_channels(image, channels))
    return as_tensor(pixels).to(device, non_blocking=device.type == "cuda")


def upload_images(images: Sequence[Pixels], channels: int, device: torch.device) -> Tensor:
    """Copy images to the device in one transfer, as bytes with one image straight after another."""
    if len(images) == 1:
        return upload_image(images[0], channels, device)
    on_gpu, start = device.type == "cuda", 0
    count = channels * sum(image.shape[0] * image.shape[1] for image in images)
    # PyTorch caches pinned memory, and reuses a block only once the transfer from it has ended.
    staging = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
    memory = staging.numpy()
    for image in images:
        pixels = convert_channels(image, channels)
        memory[start : start + pixels.size].reshape(pixels.shape)[:] = pixels
        start += pixels.size
    return staging.to(device, non_blocking=on_gpu)


def to_input(image: Pixels, channels: int, device: torch.device) -> Tensor:
    """Upload an image as bytes, and convert it to (1, channels, H, W) floats from 0 to 1."""
    return upload_image(image, channels, device)[None].permute(0, 3, 1, 2).float().div_(255)


def get_size(image: Tensor) -> tuple[int, int]:
    return image.shape[-1], image.shape[-2]


def unletterbox_boxes(boxes: Tensor, resizes: list[Resize]) -> Tensor:
    """Convert (N, boxes, 4) from fractions of the network's input to fractions of each image."""
    if all(resize.inner == resize.outer for resize in resizes):
        return boxes
    fractions = [[each.inner[axis] / each.outer[axis] for axis in (0, 1)] for each in resizes]
    scale = boxes.new_tensor(fractions)[:, None]
    return torch.cat([(boxes[..., :2] - 0.5) / scale + 0.5, boxes[..., 2:] / scale], -1)
