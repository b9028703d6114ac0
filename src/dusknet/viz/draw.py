"""Drawing boxes and captions on images, and tiling pictures into a sheet."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.formats.labels import Truth

_HUE_STEP = 0.618034  # Stepping the hue by the golden ratio keeps class colours far apart.
_GAUGE_COLOURS = (0.97, "red"), (0.57, "yellow"), (-np.inf, "lime")
_GAP = 2


def draw_detections(
    pixels: Pixels, detections: Boxes, names: list[str], with_scores: bool = True
) -> Image.Image:
    picture = Image.fromarray(pixels)
    canvas = ImageDraw.Draw(picture)
    font_size = max(11, max(picture.size) // 50)
    font = ImageFont.load_default(font_size)

    boxes = detections.keep_best_classes()
    corners = np.clip(boxes.to_corners(), 0, np.tile(picture.size, 2) - 1)
    for row in reversed(range(len(boxes))):  # The most confident box is drawn last, on top.
        left, top, right, bottom = corners[row].tolist()
        hue = int(boxes.classes[row]) * _HUE_STEP % 1
        colour = tuple(round(255 * level) for level in hsv_to_rgb(hue, 0.6, 1))
        canvas.rectangle((left, top, right, bottom), outline=colour, width=max(1, font_size // 6))

        same_box = detections.take(detections.box_ids == boxes.box_ids[row])
        pairs = zip(same_box.classes, same_box.scores, strict=True)
        label = ", ".join(f"{names[c]} {p:.0%}" if with_scores else names[c] for c, p in pairs)
        width, height = font.getlength(label) + 4, font_size + 3
        x, y = max(0, min(left, picture.width - width)), max(0, top - height)
        canvas.rectangle((x, y, x + width, y + height), fill=colour)
        canvas.text((x + 2, y), label, fill="black", font=font)
    return picture


def draw_truth(pixels: Pixels, truth: Truth, names: list[str]) -> Image.Image:
    ones, size = np.ones(len(truth), np.float32), (pixels.shape[1], pixels.shape[0])
    boxes = Boxes(truth[:, :4], ones, truth[:, 4].astype(np.int64), np.arange(len(truth)), size)
    return draw_detections(pixels, boxes, names, with_scores=False)


def draw_caption(pixels: Pixels, lines: list[str], gauge: float | None = None) -> Pixels:
    """Draw text at the top left. If `gauge` (0 to 1) is given, draw it as a bar at the bottom."""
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


def tile_pictures(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(each.size[axis] for each in pictures) + _GAP for axis in (0, 1))
    rows = -(-len(pictures) // columns)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet.paste(picture, (_GAP + column * width, _GAP + row * height))
    return sheet
