"""Drawing boxes, captions and counting lines on images, and tiling pictures into a sheet.

The functions whose names end in `_on` draw in place. They copy cached bitmaps into slices of the
array, which is fast enough for hundreds of video frames a second.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.formats.labels import Truth
from dusknet.viz.fonts import replace_undrawable, split_by_font

Colour = tuple[int, int, int]

_BLACK, _WHITE, _YELLOW = (0, 0, 0), (255, 255, 255), (255, 255, 0)
_HUE_STEP = 0.618034  # Stepping the hue by the golden ratio keeps class colours far apart.
_GAUGE_COLOURS = (0.97, (255, 0, 0)), (0.57, _YELLOW), (-np.inf, (0, 255, 0))
_GAP = 2
_LONGEST_WORD = 100
_LARGEST_CACHED_FONT = 100  # This covers 4K video. Larger bitmaps would fill the memory.


def draw_on(
    pixels: Pixels,
    boxes: Boxes,
    names: Sequence[str],
    track_ids: NDArray[np.int64] | None = None,
    with_scores: bool = True,
) -> None:
    """Draw each box with its classes. `track_ids` has an id for each row of `boxes`."""
    height, width = pixels.shape[:2]
    font_size = max(11, max(width, height) // 50)
    corners = np.nan_to_num(boxes.to_corners()).clip(0, (width - 1, height - 1) * 2)
    edges, classes = corners.astype(int).tolist(), boxes.classes.tolist()
    scores = boxes.scores.tolist()
    rows_by_box = defaultdict(list)
    for row, box_id in enumerate(boxes.box_ids.tolist()):
        rows_by_box[box_id].append(row)

    for rows in reversed(rows_by_box.values()):  # The most confident box is drawn last, on top.
        left, top, right, bottom = edges[rows[0]]
        colour = _choose_colour(classes[rows[0]])
        _draw_outline(pixels[top : bottom + 1, left : right + 1], colour, max(1, font_size // 6))
        words = [] if track_ids is None else [f"#{track_ids[rows[0]]}"]
        for row in rows:
            words.append(replace_undrawable(names[classes[row]], classes[row]))
            if with_scores:
                words.append(f"{scores[row]:.0%}")
            if row != rows[-1]:
                words[-1] += ","
        _draw_words(pixels, left, top - _measure_line_height(font_size), words, font_size, colour)


def draw_caption_on(pixels: Pixels, lines: Sequence[str], gauge: float | None = None) -> None:
    """Draw text at the top left. If `gauge` (0 to 1) is given, draw it as a bar at the bottom."""
    height, width = pixels.shape[:2]
    font_size = max(11, max(width, height) // 40)
    for top, line in zip(range(0, height, _measure_line_height(font_size)), lines, strict=False):
        _draw_words(pixels, 0, top, line.split(), font_size, _BLACK)
    if gauge is not None:
        colour = next(colour for level, colour in _GAUGE_COLOURS if gauge > level)
        _fill(pixels[-font_size:], _BLACK)
        _fill(pixels[-font_size:, : round(max(0, gauge) * width)], colour)


def draw_counting_line_on(
    pixels: Pixels,
    line: Sequence[float],
    counts: Mapping[int, Mapping[str, int]],
    names: Sequence[str],
) -> None:
    """Draw the line X1, Y1, X2, Y2, and a caption of its crossings by class id and direction."""
    pixels[_trace_line(tuple(line), *pixels.shape[:2])] = _YELLOW
    captions = [
        f"{replace_undrawable(names[class_id], class_id)}: "
        + ", ".join(f"{count} {direction}" for direction, count in crossings.items())
        for class_id, crossings in sorted(counts.items())
    ]
    draw_caption_on(pixels, captions)


def draw_detections(
    pixels: Pixels, detections: Boxes, names: Sequence[str], with_scores: bool = True
) -> Image.Image:
    draw_on(copy := pixels.copy(), detections, names, with_scores=with_scores)
    return Image.fromarray(copy)


def draw_truth(pixels: Pixels, truth: Truth, names: Sequence[str]) -> Image.Image:
    ones, size = np.ones(len(truth), np.float32), (pixels.shape[1], pixels.shape[0])
    boxes = Boxes(truth[:, :4], ones, truth[:, 4].astype(np.int64), np.arange(len(truth)), size)
    return draw_detections(pixels, boxes, names, with_scores=False)


def draw_caption(pixels: Pixels, lines: Sequence[str], gauge: float | None = None) -> Pixels:
    draw_caption_on(copy := pixels.copy(), lines, gauge)
    return copy


def tile_pictures(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(each.size[axis] for each in pictures) + _GAP for axis in (0, 1))
    rows = -(-len(pictures) // columns)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet.paste(picture, (_GAP + column * width, _GAP + row * height))
    return sheet


@lru_cache(1024)
def _choose_colour(class_id: int) -> Colour:
    red, green, blue = (round(255 * x) for x in hsv_to_rgb(class_id * _HUE_STEP % 1, 0.6, 1))
    return red, green, blue


def _draw_outline(box: Pixels, colour: Colour, thickness: int) -> None:
    for edge in box[:thickness], box[-thickness:], box[:, :thickness], box[:, -thickness:]:
        _fill(edge, colour)


def _fill(area: Pixels, colour: Colour) -> None:
    # NumPy repeats a whole row many times faster than it repeats one pixel.
    area[:] = np.ndarray((area.shape[1], 3), np.uint8, bytes(colour) * area.shape[1])


def _draw_words(
    pixels: Pixels, left: int, top: int, words: list[str], font_size: int, background: Colour
) -> None:
    """Draw a line of text on a plate, moved into the picture if it would stick out."""
    # Words are cached one by one, because a label's score changes in every frame.
    render = _render_word if font_size <= _LARGEST_CACHED_FONT else _render_word.__wrapped__
    bitmaps = [render(word[:_LONGEST_WORD], font_size, background) for word in words]
    width = sum(bitmap.shape[1] for bitmap in bitmaps)
    left, top = max(0, min(left, pixels.shape[1] - width)), max(0, top)
    for bitmap in bitmaps:
        area = pixels[top : top + bitmap.shape[0], left : left + bitmap.shape[1]]
        area[:] = bitmap[: area.shape[0], : area.shape[1]]
        left += bitmap.shape[1]


@lru_cache(2048)
def _render_word(word: str, font_size: int, background: Colour) -> Pixels:
    render = _render_mask if font_size <= _LARGEST_CACHED_FONT else _render_mask.__wrapped__
    mask = render(word, font_size)
    plate = Image.new("RGB", mask.size, background)
    plate.paste(_WHITE if background == _BLACK else _BLACK, mask=mask)
    return np.asarray(plate)


@lru_cache(1024)
def _render_mask(word: str, font_size: int) -> Image.Image:
    runs, margin = split_by_font(word.replace("\n", " "), font_size), max(2, font_size // 7)
    width = math.ceil(sum(font.getlength(text) for text, font in runs)) + 2 * margin
    mask = Image.new("L", (width, _measure_line_height(font_size)))
    canvas, left = ImageDraw.Draw(mask), float(margin)
    for text, font in runs:
        canvas.text((left, font_size * 0.95), text, 255, font, "ls")
        left += font.getlength(text)
    return mask


def _measure_line_height(font_size: int) -> int:
    return math.ceil(1.2 * font_size)


@lru_cache(8)
def _trace_line(line: tuple[float, ...], height: int, width: int) -> tuple[NDArray[np.intp], ...]:
    """Return the rows and columns of the pixels that a line covers."""
    mask = Image.new("1", (width, height))
    ImageDraw.Draw(mask).line(line, 1, max(2, max(width, height) // 400))
    return np.nonzero(np.asarray(mask))
