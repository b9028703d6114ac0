"""Converting decoded samples of any depth, transparency and colour profile to 8-bit sRGB."""

from functools import lru_cache
from io import BytesIO
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Samples = NDArray[Any]
"""Integers or floats of shape (height, width, bands): grey or RGB, and then alpha, if any."""

_FULL_SCALES = 1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1
_SAMPLED_SIDE = 512
# Applying a profile takes ten times as long as decoding a JPEG. It is not worth that for Display P3
# and Adobe RGB, in which phones and cameras save, as they move these colours only a few levels.
_ORDINARY_COLOURS = np.array([[*product((96, 128, 160), repeat=3)]], np.uint8)
_NEGLIGIBLE_LEVELS = 8


def get_samples(image: Image.Image) -> Samples:
    """Return the samples of a Pillow image in any mode."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 0 and 255.
        return np.asarray(image)[..., None]
    if image.mode == "CMYK" and (to_srgb := _build_transform(_get_profile(image), "CMYK")):
        image = to_srgb.apply(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def convert_to_srgb(samples: Samples, image: Image.Image) -> NDArray[np.uint8]:
    """Return the colours that `image` shows on a white page, given its decoded samples."""
    has_alpha = samples.shape[2] in (2, 4)
    colours, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
    if colours.dtype != np.uint8:
        colours = _reduce_depth(colours)
    if colours.shape[2] == 1:
        colours = np.concatenate([colours] * 3, 2)
    elif to_srgb := _build_transform(_get_profile(image), "RGB"):
        colours = np.array(to_srgb.apply(Image.fromarray(colours)))
    return colours if alpha is None else _lay_on_white(colours, alpha)


def _reduce_depth(samples: Samples) -> NDArray[np.uint8]:
    black, white = _find_black_and_white(samples)
    levels = samples.astype(np.result_type(samples, np.float32))
    # `fmax` also turns NaN, which marks missing data, into black.
    np.fmin(np.fmax(levels, black, out=levels), white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    return levels.round(out=levels).astype(np.uint8, order="C")


def _find_black_and_white(samples: Samples) -> tuple[float, float]:
    """Return the values that become 0 and 255.

    A file does not say what scale it uses: a 12-bit camera fills a sixteenth of a 16-bit file's
    range, and a thermal one far less. So values that span half of a usual scale keep that scale,
    and any others are stretched.
    """
    height, width, _ = samples.shape
    values = np.unique(samples[:: height // _SAMPLED_SIDE + 1, :: width // _SAMPLED_SIDE + 1])
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return 0, 1
    # Leave out dead pixels and no-data markers. Among the distinct values they are few and far off.
    low, high = np.percentile(values, (2, 98))
    values = values[(low - (high - low) <= values) & (values <= high + (high - low))]
    low, high = float(values[0]), float(values[-1])
    full_scale = next((scale for scale in _FULL_SCALES if high <= scale), high)
    keeps_scale = low == high or (low >= 0 and high - low >= full_scale / 2)
    return (0, full_scale) if keeps_scale else (low, high)


def _lay_on_white(colours: NDArray[np.uint8], alpha: NDArray[Any]) -> NDArray[np.uint8]:
    if alpha.dtype != np.uint8:  # Some programs write 255 for opaque, whatever the depth.
        opaque = next((scale for scale in _FULL_SCALES if alpha.max() <= scale), alpha.max())
        alpha = (alpha * np.float32(255 / opaque)).clip(0, 255).round().astype(np.uint8)
    if alpha.min() == 255:
        return colours
    page = Image.new("RGB", alpha.shape[::-1], "white")
    page.paste(Image.fromarray(colours), mask=Image.fromarray(alpha))
    return np.array(page)


def _get_profile(image: Image.Image) -> bytes:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) else b""


@lru_cache(16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return an ICC profile's transform to sRGB, or None if it is unusable or changes little."""
    try:
        transform = ImageCms.buildTransform(
            BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        converted = np.asarray(transform.apply(Image.fromarray(_ORDINARY_COLOURS)), int)
        if np.abs(converted - _ORDINARY_COLOURS).mean() < _NEGLIGIBLE_LEVELS:
            return None
    return transform
