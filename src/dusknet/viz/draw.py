"""Drawing boxes and captions on images, and tiling pictures into a sheet."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw

from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.formats.labels import Truth
from dusknet.viz.fonts import Font, replace_undrawable, split_by_font

_HUE_STEP = 0.618034  # Stepping the hue by the golden ratio keeps class colours far apart.
_GAUGE_COLOURS = (0.97, "red"), (0.57, "yellow"), (-np.inf, "lime")
_GAP, _LINE_SPACING = 2, 8


def draw_detections(
    pixels: Pixels, detections: Boxes, names: list[str], with_scores: bool = True
) -> Image.Image:
    picture = Image.fromarray(pixels)
    canvas = ImageDraw.Draw(picture)
    font_size = max(11, max(picture.size) // 50)

    boxes = detections.keep_best_classes()
    corners = np.clip(boxes.to_corners(), 0, np.tile(picture.size, 2) - 1)
    for row in reversed(range(len(boxes))):  # The most confident box is drawn last, on top.
        left, top, right, bottom = corners[row].tolist()
        hue = int(boxes.classes[row]) * _HUE_STEP % 1
        colour = tuple(round(255 * level) for level in hsv_to_rgb(hue, 0.6, 1))
        canvas.rectangle((left, top, right, bottom), outline=colour, width=max(1, font_size // 6))

        same_box = detections.take(detections.box_ids == boxes.box_ids[row])
        pairs = zip(same_box.classes, same_box.scores, strict=True)
        named = ((replace_undrawable(names[c], c), p) for c, p in pairs)
        label = ", ".join(f"{name} {p:.0%}" if with_scores else name for name, p in named)
        runs = split_by_font(label, font_size)
        width, height = sum(font.getlength(text) for text, font in runs) + 4, font_size + 3
        x, y = max(0, min(left, picture.width - width)), max(0, top - height)
        canvas.rectangle((x, y, x + width, y + height), fill=colour)
        _draw_runs(canvas, x + 2, y + font_size, runs, "black")
    return picture


def draw_truth(pixels: Pixels, truth: Truth, names: list[str]) -> Image.Image:
    ones, size = np.ones(len(truth), np.float32), (pixels.shape[1], pixels.shape[0])
    boxes = Boxes(truth[:, :4], ones, truth[:, 4].astype(np.int64), np.arange(len(truth)), size)
    return draw_detections(pixels, boxes, names, with_scores=False)


def draw_caption(pixels: Pixels, lines: list[str], gauge: float | None = None) -> Pixels:
    """Draw text at the top left. If `gauge` (0 to 1) is given, draw it as a bar at the bottom."""
    picture = Image.fromarray(pixels)
    canvas, size = ImageDraw.Draw(picture), max(11, max(picture.size) // 40)
    for number, line in enumerate(lines):
        baseline = 2 + size + number * (size + _LINE_SPACING)
        _draw_runs(canvas, 4, baseline, split_by_font(line, size), "white", outline=2)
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


def _draw_runs(
    canvas: ImageDraw.ImageDraw,
    x: float,
    baseline: float,
    runs: list[tuple[str, Font]],
    colour: str,
    outline: int = 0,
) -> None:
    for text, font in runs:
        position = x, baseline
        canvas.text(position, text, colour, font, "ls", stroke_width=outline, stroke_fill="black")
        x += font.getlength(text)
