"""Rendering, blurring and adding noise to a batch of augmented images.

A patch is a source image that is resampled, recoloured and drawn into a rectangle of the output.
An ordinary image has one patch, and a mosaic has four. Mixup adds a second patch at half opacity.
"""

from collections.abc import Sequence
from typing import Any

import cv2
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
_HUE_STEPS = 180  # The number of hues in OpenCV's 8-bit HSV.


def render_reference(sources: Sequence[Pixels], patches: Patches, out: Pixels) -> None:
    """Draw each source image on the HWC image `out`, as described by its `PATCH` record."""
    for source, patch in zip(sources, patches, strict=True):
        left, top, right, bottom = map(int, patch["window"])
        (step_x, step_y), (shear_x, shear_y) = step, shear = patch["step"], patch["shear"]
        x, y = patch["origin"] + step * (left, top) + shear * (top, left)
        if right <= left or bottom <= top:
            continue
        view = cv2.warpAffine(
            source,
            np.array([[step_x, shear_x, x], [shear_y, step_y, y]]),
            (right - left, bottom - top),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=patch["fill"].tolist(),
        )
        view = _recolour(view, float(patch["hue"]), patch["saturation"], patch["exposure"])
        window, opacity = out[top:bottom, left:right], float(patch["opacity"])
        window[:] = np.atleast_3d(cv2.addWeighted(window, 1 - opacity, view, opacity, 0))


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


def _recolour(view: NDArray[Any], hue: float, saturation: float, exposure: float) -> NDArray[Any]:
    if (hue, saturation, exposure) == (0, 1, 1):
        return view
    if view.ndim == 2:
        return cv2.convertScaleAbs(view, alpha=float(exposure))
    levels = np.arange(256)
    turned = np.round(levels + hue * _HUE_STEPS) % _HUE_STEPS
    table = np.dstack([turned, levels * saturation, levels * exposure]).round().clip(max=255)
    hsv = cv2.LUT(cv2.cvtColor(view, cv2.COLOR_RGB2HSV), table.astype(np.uint8))
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
