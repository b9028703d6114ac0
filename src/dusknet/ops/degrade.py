"""Blur and noise, on a whole batch of augmented images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.ops.boxes import edges


def blur(images: Tensor, sizes: Tensor, largest: int) -> Tensor:
    """A Gaussian blur of each image with its own odd kernel size. Size 1 changes nothing."""
    count, channels, height, width = images.shape
    reach = min(largest // 2, height - 1, width - 1)
    offset = torch.arange(-reach, reach + 1, device=images.device)
    sigma = 0.3 * ((sizes[:, None] - 1) / 2 - 1) + 0.8  # OpenCV's rule, which Darknet relies on
    taps = (-0.5 * (offset / sigma).square()).exp() * (offset.abs() <= sizes[:, None] // 2)
    taps = (taps / taps.sum(1, keepdim=True)).to(images.dtype)
    taps = taps[:, None].expand(-1, channels, -1).reshape(count * channels, 1, 1, -1)

    planes = F.pad(images.reshape(1, -1, height, width), (reach,) * 4, mode="reflect")
    planes = F.conv2d(planes, taps, groups=len(taps))
    return F.conv2d(planes, taps.mT, groups=len(taps)).reshape(images.shape)


def mask_boxes(truth: Tensor, height: int, width: int) -> Tensor:
    """Which pixels some box of `truth` covers: (N, 1, height, width)."""
    low, high = edges(truth)

    def within(axis: int, size: int) -> Tensor:
        centre = (torch.arange(size, device=truth.device) + 0.5) / size
        return ((centre >= low[..., axis, None]) & (centre < high[..., axis, None])).float()

    return (within(1, height).mT @ within(0, width) > 0)[:, None]


def add_noise(images: Tensor, deviations: Tensor) -> Tensor:
    noise = torch.randn_like(images) * deviations.to(images.dtype)[:, None, None, None]
    return (images + noise).clamp_(0, 1)
