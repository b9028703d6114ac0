"""A classifier's answer drawn on a frame."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dusknet.formats.images import Pixels

_GAUGE_COLOURS = (0.97, "red"), (0.57, "yellow"), (-np.inf, "lime")


def draw_caption(pixels: Pixels, lines: list[str], gauge: float | None = None) -> Pixels:
    """`gauge` is a level from 0 to 1, shown as a bar along the bottom."""
    picture = Image.fromarray(pixels)
    canvas, size = ImageDraw.Draw(picture), max(11, max(picture.size) // 40)
    font = ImageFont.load_default(size)
    canvas.text((4, 2), "\n".join(lines), "white", font, stroke_width=2, stroke_fill="black")
    if gauge is not None:
        colour = next(colour for level, colour in _GAUGE_COLOURS if gauge > level)
        width, height = picture.size
        canvas.rectangle((0, height - size, width, height), "black")
        canvas.rectangle((0, height - size, max(0, gauge) * width, height), colour)
    return np.asarray(picture)
