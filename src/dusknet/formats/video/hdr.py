"""Tone mapping HDR video, such as a phone's, to the ordinary colours that networks train on.

The constants are those of ITU-R BT.2100 and BT.2087. FFmpeg's scaler can convert HDR too, but it
clips the highlights and takes seconds to start.
"""

from functools import cache

import numpy as np
from av.video.reformatter import ColorTrc
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from dusknet.formats.images import Pixels

HDR_CURVES = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

_TABLE_SIDE = 33
_WHITE_NITS = 203  # The brightness of white paper in HDR video.
_KNEE = 0.6  # Light above this share of white is compressed.
_DISPLAY_GAMMA = 2.4
_BT2020_LUMA = 0.2627, 0.6780, 0.0593
_BT2020_TO_BT709 = (
    (1.6605, -0.5876, -0.0728),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1187),
)


def tone_map(pixels: Pixels, curve: int) -> Pixels:
    """Convert BT.2020 RGB, coded with one of `HDR_CURVES`, to BT.709."""
    return np.array(Image.fromarray(pixels).filter(_build_table(curve)))


@cache
def _build_table(curve: int) -> ImageFilter.Color3DLUT:
    # In Pillow's table, red changes fastest.
    signal = np.indices([_TABLE_SIDE] * 3).reshape(3, -1)[::-1].T / (_TABLE_SIDE - 1)
    nits = _decode_pq(signal) if curve == ColorTrc.SMPTE2084 else _decode_hlg(signal)
    light = (nits @ np.transpose(_BT2020_TO_BT709)).clip(0) / _WHITE_NITS
    excess = (light - _KNEE).clip(0)
    light += excess / (1 + excess / (1 - _KNEE)) - excess
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (light ** (1 / _DISPLAY_GAMMA)).ravel().tolist())


def _decode_pq(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    root = signal ** (32 / 2523)
    return 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 299 / 16 * root)) ** (8192 / 1305)


def _decode_hlg(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the light that a display with a peak of 1,000 nits gives."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ _BT2020_LUMA)[:, None] ** 0.2
