"""Drawing a batch of augmented images from 8-bit sources.

An image is a stack of patches, each a recoloured, resampled source seen through a window. One patch
makes an ordinary image, a half-opaque second one a mixup, and four windows a mosaic.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dusknet.formats.images import Pixels

PATCH = np.dtype(
    [
        # The output's pixel (x, y) shows the source at step * (x, y) + shear * (y, x) + origin.
        ("step", "f4", 2),
        ("origin", "f4", 2),
        ("window", "f4", 4),  # left, top, right, bottom in the output
        ("fill", "f4", 3),  # the colour beyond the source's edges, from 0 to 255
        ("hue", "f4"),  # added, in turns of the colour wheel
        ("saturation", "f4"),  # multiplied
        ("exposure", "f4"),  # multiplied
        ("opacity", "f4"),
        ("shear", "f4", 2),
    ]
)
Patches = NDArray[Any]

_HUE_STEPS = 180  # in OpenCV's 8-bit HSV


def render_reference(sources: Sequence[Pixels], patches: Patches, out: Pixels) -> None:
    """Lay one image's patches on `out`, which is (height, width, channels)."""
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
