"""Rendering, blurring and adding noise to a batch of augmented images.

A patch is a source image that is resampled, recoloured and drawn into a rectangle of the output.
An ordinary image has one patch, and a mosaic has four. Mixup adds a second patch at half opacity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dusknet.formats.images import Pixels
from dusknet.ops.boxes import edges

PATCH = np.dtype(
    [
        # The output's pixel (x, y) shows the source at step * (x, y) + shear * (y, x) + origin.
        ("step", "f4", 2),
        ("origin", "f4", 2),
        ("window", "f4", 4),  # The left, top, right and bottom edges in the output.
        ("fill", "f4", 3),  # The colour beyond the source's edges, from 0 to 255.
        ("hue", "f4"),  # The hue shift, in turns of the colour wheel.
        ("saturation", "f4"),  # The factor for HSV saturation.
        ("exposure", "f4"),  # The factor for HSV value.
        ("opacity", "f4"),
        ("shear", "f4", 2),
    ]
)
Patches = NDArray[Any]


def render_reference(sources: Sequence[Pixels], patches: Patches, out: Pixels) -> None:
    """Draw each source image on the HWC image `out`, as described by its `PATCH` record."""
    for source, patch in zip(sources, patches, strict=True):
        left, top, right, bottom = map(int, patch["window"])
        if right <= left or bottom <= top:
            continue
        xy = np.dstack(np.meshgrid(range(left, right), range(top, bottom)))
        positions = patch["step"] * xy + patch["shear"] * xy[..., ::-1] + patch["origin"]
        grid = torch.from_numpy((2 * positions + 1) / source.shape[1::-1] - 1).float()
        # `grid_sample` pads with zeros, so make the fill colour zero while it samples.
        fill = patch["fill"][: source.shape[2]]
        planes = torch.from_numpy(source - fill).permute(2, 0, 1)
        view = F.grid_sample(planes[None], grid[None], align_corners=False)[0].permute(1, 2, 0)
        view = _recolour(
            view + torch.from_numpy(fill), *patch[["hue", "saturation", "exposure"]].item()
        )
        window = torch.from_numpy(out[top:bottom, left:right])
        window.copy_(window.float().lerp(view, float(patch["opacity"])).round())


def blur(images: Tensor, sizes: Tensor, largest: int) -> Tensor:
    """Gaussian-blur each image. `sizes` holds an odd kernel size per image, and 1 means no blur."""
    count, channels, height, width = images.shape
    reach = min(largest // 2, height - 1, width - 1)
    offset = torch.arange(-reach, reach + 1, device=images.device)
    sigma = 0.3 * ((sizes[:, None] - 1) / 2 - 1) + 0.8  # Darknet uses OpenCV's default sigma.
    taps = (-0.5 * (offset / sigma).square()).exp() * (offset.abs() <= sizes[:, None] // 2)
    taps = (taps / taps.sum(1, keepdim=True)).to(images.dtype)
    taps = taps[:, None].expand(-1, channels, -1).reshape(count * channels, 1, 1, -1)

    planes = F.pad(images.reshape(1, -1, height, width), (reach,) * 4, mode="reflect")
    planes = F.conv2d(planes, taps, groups=len(taps))
    return F.conv2d(planes, taps.mT, groups=len(taps)).reshape(images.shape)


def mask_boxes(truth: Tensor, height: int, width: int) -> Tensor:
    """Return an (N, 1, height, width) mask of the pixels that any box of `truth` covers."""
    low, high = edges(truth)

    def within(axis: int, size: int) -> Tensor:
        centre = (torch.arange(size, device=truth.device) + 0.5) / size
        return ((centre >= low[..., axis, None]) & (centre < high[..., axis, None])).float()

    return (within(1, height).mT @ within(0, width) > 0)[:, None]


def add_noise(images: Tensor, deviations: Tensor) -> Tensor:
    noise = torch.randn_like(images) * deviations.to(images.dtype)[:, None, None, None]
    return (images + noise).clamp_(0, 1)


def _recolour(view: Tensor, hue: float, saturation: float, exposure: float) -> Tensor:
    """Change an HWC image of levels from 0 to 255 in HSV space."""
    if view.shape[2] == 1:
        return (view * exposure).clamp(max=255)
    value, largest = view.max(2, keepdim=True)
    chroma = value - view.amin(2, keepdim=True)
    difference = (view.roll(-1, 2) - view.roll(1, 2)).gather(2, largest)
    sixths = 2 * largest + difference / chroma.clamp(min=1e-7) + 6 * hue
    purity = (saturation * chroma / value.clamp(min=1e-7)).clamp(max=1)
    sectors = (sixths + view.new_tensor([5, 3, 1])) % 6
    weights = torch.minimum(sectors, 4 - sectors).clamp(0, 1)
    return (value * exposure).clamp(max=255) * (1 - purity * weights)
