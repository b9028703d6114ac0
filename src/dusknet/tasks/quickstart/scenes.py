"""Pictures of coloured shapes on a mottled ground, with their boxes."""

from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw

from dusknet.formats.labels import Truth

NAMES = "circle", "square", "triangle"
_SIDE = 320
_SMALLEST, _LARGEST = 0.18, 0.38


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Truth]:
    ground = Image.fromarray(rng.integers(15, 90, (5, 5, 3), np.uint8))
    picture = ground.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    boxes: list[tuple[float, float, float, float, int]] = []
    for _ in range(6):
        size = rng.uniform(_SMALLEST, _LARGEST)
        x, y = rng.uniform(size / 2, 1 - size / 2, 2)
        if any(max(abs(x - a), abs(y - b)) < (size + other) / 2 for a, b, other, *_ in boxes):
            continue
        kind = int(rng.integers(len(NAMES)))
        boxes.append((x, y, size, size, kind))

        colour = tuple(int(255 * c) for c in hsv_to_rgb(rng.random(), *rng.uniform(0.6, 1, 2)))
        left, top, right, bottom = _SIDE * (
            np.array([x, y, x, y]) + np.repeat([-size, size], 2) / 2
        )
        if NAMES[kind] == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), (x * _SIDE, top)], colour)
        else:
            shape = canvas.ellipse if NAMES[kind] == "circle" else canvas.rectangle
            shape((left, top, right, bottom), colour)
    return picture, np.array(boxes, np.float32)
