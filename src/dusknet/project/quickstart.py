"""`dusknet quickstart`: a small project of drawn shapes, which needs no download."""

from colorsys import hsv_to_rgb
from importlib.resources import files
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dusknet.errors import DusknetError
from dusknet.formats.images import write_image
from dusknet.formats.labels import Truth, write_labels
from dusknet.formats.writing import make_folder, write_text

NAMES = "circle", "square", "triangle"
_SIDE = 320
_MIN_SIZE, _MAX_SIZE = 0.18, 0.38
DATA, CFG = "shapes.data", "shapes.cfg"
_SPLITS = {"train": 300, "valid": 60}


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Truth]:
    background = Image.fromarray(rng.integers(15, 90, (5, 5, 3), np.uint8))
    picture = background.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    boxes: list[tuple[float, float, float, float, int]] = []
    for _ in range(6):
        size = rng.uniform(_MIN_SIZE, _MAX_SIZE)
        x, y = rng.uniform(size / 2, 1 - size / 2, 2)
        if any(max(abs(x - a), abs(y - b)) < (size + other) / 2 for a, b, other, *_ in boxes):
            continue
        class_id = int(rng.integers(len(NAMES)))
        boxes.append((x, y, size, size, class_id))

        colour = tuple(int(255 * c) for c in hsv_to_rgb(rng.random(), *rng.uniform(0.6, 1, 2)))
        left, right = _SIDE * (x - size / 2), _SIDE * (x + size / 2)
        top, bottom = _SIDE * (y - size / 2), _SIDE * (y + size / 2)
        if NAMES[class_id] == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), (x * _SIDE, top)], colour)
        else:
            shape = canvas.ellipse if NAMES[class_id] == "circle" else canvas.rectangle
            shape((left, top, right, bottom), colour)
    return picture, np.array(boxes, np.float32)


def find_unused_folder() -> Path:
    names = (f"dusknet-quickstart{f'-{n}' if n > 1 else ''}" for n in count(1))
    return next(path for path in map(Path, names) if not path.exists())


def write_project(folder: Path, seed: int) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        raise DusknetError("is not empty; name a new folder for the project", folder)
    make_folder(folder / "images")
    rng = np.random.default_rng(seed)
    for split, size in _SPLITS.items():
        images = [f"images/{split}_{number:03}.jpg" for number in range(size)]
        for image in images:
            picture, truth = draw_scene(rng)
            write_image(folder / image, picture)
            write_labels((folder / image).with_suffix(".txt"), truth)
        write_text(folder / f"{split}.txt", "".join(f"{image}\n" for image in images))

    keys = {"classes": len(NAMES), "train": "train.txt", "valid": "valid.txt"}
    keys |= {"names": "shapes.names", "backup": "backup"}
    write_text(folder / DATA, "".join(f"{key} = {value}\n" for key, value in keys.items()))
    write_text(folder / "shapes.names", "".join(f"{name}\n" for name in NAMES))
    write_text(folder / CFG, files(__package__).joinpath(CFG).read_text("utf-8"))
