"""The report's pictures: small embedded JPEGs, with the boxes and captions to lay over them."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from dusknet.errors import DusknetError
from dusknet.formats.images import read_image

Window = tuple[int, int, int, int]
"""The left, top, right and bottom of the part of an image to show. It may overhang the image."""

_THREADS = 8  # Each holds one decoded photo, so this also bounds the memory.
_JPEG_QUALITY = 72
_MAX_ASPECT = 2.5
_CLOSE_UP_MARGIN, _MIN_CLOSE_UP = 1.8, 96
_MAX_CAPTIONS, _MAX_REPEATS, _MAX_CAPTION_LENGTH = 10, 2, 24
# These estimate a caption's size in a small picture, as fractions of the picture's width.
_LETTER_WIDTH, _CAPTION_HEIGHT = 0.025, 0.06


class Crop(NamedTuple):
    path: Path
    side: int
    """The most pixels that the JPEG's longer side may have."""
    window: Window | None = None


class Mark(NamedTuple):
    """A box to draw, by its corners in pixels. `style` is a class in the style sheet."""

    corners: ArrayLike
    style: str
    name: str = ""
    score: float | None = None


class Caption(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float
    text: str
    style: str

    def covers(self, other: "Caption") -> bool:
        is_level = abs(self.bottom - other.bottom) < self.height
        return is_level and -self.width < self.left - other.left < other.width


class Overlay(NamedTuple):
    aspect: float
    outlines: dict[str, str]
    """An SVG path for each style, in thousandths of the picture."""
    captions: list[Caption]


def encode_crops(crops: Sequence[Crop]) -> list[str | None]:
    """Return each crop as a data URI, or None if its file can no longer be read."""
    with ThreadPoolExecutor(_THREADS, "dusknet-report") as pool:
        return list(pool.map(_encode_crop, crops))


def frame_whole(size: tuple[int, int]) -> Window:
    """Return the whole image, with bars beside it if it is very narrow."""
    spare_x, spare_y = (max(0, round((b / _MAX_ASPECT - a) / 2)) for a, b in (size, size[::-1]))
    return -spare_x, -spare_y, size[0] + spare_x, size[1] + spare_y


def frame_close_up(size: tuple[int, int], marks: Sequence[Mark]) -> Window:
    """Return a square around the marks, which overhangs the image as little as it can."""
    corners = np.reshape([mark.corners for mark in marks], (-1, 2))
    low, high = corners.min(0), corners.max(0)
    extent = (high - low).max()
    side = int(max(min(max(_CLOSE_UP_MARGIN * extent, _MIN_CLOSE_UP), min(size)), extent, 1))
    room = np.subtract(size, side)
    start = np.where(room < 0, room / 2, ((low + high - side) / 2).clip(0, room))
    left, top = start.astype(int).tolist()
    return left, top, left + side, top + side


def lay_out(marks: Sequence[Mark], window: Window) -> Overlay:
    """Outline every mark. Caption only the first few of a class, as captions hide objects."""
    origin, size = window[:2], np.subtract(window[2:], window[:2])
    aspect = float(size[0] / size[1])
    boxes = (np.reshape([mark.corners for mark in marks], (-1, 2, 2)) - origin) / size
    outlines, captions = defaultdict[str, str](str), list[Caption]()
    repeats = Counter[tuple[str, str]]()
    for mark, (left, top, right, bottom) in zip(marks, boxes.reshape(-1, 4).tolist(), strict=True):
        x0, y0, x1, y1 = (round(1000 * each) for each in (left, top, right, bottom))
        outlines[mark.style] += f"M{x0} {y0}H{x1}V{y1}H{x0}z"
        key = mark.style, mark.name
        if mark.name and len(captions) < _MAX_CAPTIONS and repeats[key] < _MAX_REPEATS:
            caption = _make_caption(mark, left, top, _CAPTION_HEIGHT * aspect)
            if not any(map(caption.covers, captions)):
                captions.append(caption)
                repeats[key] += 1
    return Overlay(aspect, dict(reversed(outlines.items())), captions)


def _make_caption(mark: Mark, left: float, top: float, height: float) -> Caption:
    """Return a caption that stands on the box's top left corner, but inside the picture."""
    text = mark.name
    if len(text) > _MAX_CAPTION_LENGTH:
        text = f"{text[: _MAX_CAPTION_LENGTH - 1]}…"
    if mark.score is not None:
        text += f" {mark.score:.2f}"
    width = _LETTER_WIDTH * (len(text) + 1)
    return Caption(max(0, min(left, 1 - width)), max(top, height), width, height, text, mark.style)


def _encode_crop(crop: Crop) -> str | None:
    try:
        picture = Image.fromarray(read_image(crop.path))
    except DusknetError:
        return None
    window = crop.window or (0, 0, *picture.size)
    # Shrink before cropping, because the bars beside a huge narrow image would fill the memory.
    scale = min(1, crop.side / max(window[2] - window[0], window[3] - window[1]))
    width, height = (max(1, round(scale * each)) for each in picture.size)
    left, top, right, bottom = (round(scale * each) for each in window)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    picture = picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    picture.save(jpeg := BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}"
