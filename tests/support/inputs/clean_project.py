"""A tiny Darknet project whose weights find coloured tiles, so its results are known."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIZE = 64
CELL = 16
TILE = 12
BACKGROUND = 24
CLASSES = ("ember", "frost", "chalk")
EMBER, FROST, CHALK = range(3)
LISTS = ("train.txt", "valid.txt")
BOM = "\ufeff"
EXIF_ORIENTATION = 0x0112

CFG = """\
[net]
batch=8
subdivisions=2
width=64
height=64
channels=3
momentum=0.9
decay=0.0005
learning_rate=0.0001
max_batches=4
policy=constant

[convolutional]
batch_normalize=1
filters=3
size=4
stride=4
activation=leaky

[convolutional]
batch_normalize=1
filters=3
size=4
stride=4
activation=leaky

[convolutional]
filters=24
size=1
stride=1
activation=linear

[yolo]
mask=0,1,2
anchors=6,6, 12,12, 30,30
classes=3
num=3
jitter=0.1
ignore_thresh=0.7
truth_thresh=1
"""

DATA = """\
classes = 3
train = train.txt
valid = valid.txt
names = obj.names
backup = backup
"""


class Tile(NamedTuple):
    """A square in one grid cell. The brighter it is, the surer the network is of it."""

    kind: int
    column: int
    row: int
    level: int
    labelled: bool = True


# Unlabelled tiles are false positives and very dim ones are misses, so the mAP lies between
# 0 and 1. Scores within a class are far enough apart to keep their order through JPEG.
SCENES: dict[str, tuple[Tile, ...]] = {
    "dawn": (
        Tile(EMBER, 0, 0, 250),
        Tile(FROST, 2, 1, 214),
        Tile(EMBER, 1, 3, 190),
        Tile(FROST, 3, 2, 238, labelled=False),
    ),
    "noon": (
        Tile(FROST, 1, 0, 250),
        Tile(EMBER, 3, 1, 226),
        Tile(CHALK, 0, 2, 202),
        Tile(EMBER, 2, 2, 40),
        Tile(CHALK, 2, 3, 226, labelled=False),
    ),
    "dusk": (
        Tile(CHALK, 2, 0, 250),
        Tile(FROST, 0, 1, 190),
        Tile(EMBER, 3, 3, 202),
        Tile(EMBER, 1, 1, 238, labelled=False),
    ),
    "night": (
        Tile(CHALK, 3, 0, 238),
        Tile(CHALK, 1, 2, 214),
        Tile(CHALK, 0, 3, 40),
        Tile(CHALK, 0, 1, 178, labelled=False),
    ),
}


def draw(tiles: Sequence[Tile]) -> Image.Image:
    pixels = np.full((SIZE, SIZE, 3), BACKGROUND, np.uint8)
    margin = (CELL - TILE) // 2
    for tile in tiles:
        top, left = tile.row * CELL + margin, tile.column * CELL + margin
        channels = ([0], [2], [0, 1, 2])[tile.kind]
        pixels[top : top + TILE, left : left + TILE, channels] = tile.level
    return Image.fromarray(pixels)


def picture(scene: str) -> Image.Image:
    return draw(SCENES[scene])


def encode(image: Image.Image, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def jpeg(image: Image.Image, orientation: int | None = None) -> bytes:
    options: dict[str, Any] = {"quality": 95, "subsampling": 0}
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][EXIF_ORIENTATION] = orientation
    return encode(image, "JPEG", **options)


def boxes(scene: str) -> list[tuple[int, float, float, float, float]]:
    """Labels as a hand would draw them: a little off the boxes the network finds."""
    side = (TILE + 1) / SIZE
    return [
        (t.kind, ((t.column + 0.5) * CELL + 0.5) / SIZE, (t.row + 0.5) * CELL / SIZE, side, side)
        for t in SCENES[scene]
        if t.labelled
    ]


def labels(scene: str, pattern: str = "{} {:.6f} {:.6f} {:.6f} {:.6f}") -> str:
    return "".join(pattern.format(*box) + "\n" for box in boxes(scene))


def floats(*arrays: NDArray[np.float64]) -> bytes:
    return b"".join(array.astype("<f4").tobytes() for array in arrays)


def normalized_layer(kernel: NDArray[np.float64], bias: Sequence[float]) -> bytes:
    """A batch-normalized convolution whose statistics cancel out at inference."""
    scale, mean, variance = np.full(3, 0.5), np.full(3, 0.25), np.full(3, 0.25)
    return floats(np.array(bias) + mean, scale, mean, variance, kernel)


def backbone() -> bytes:
    """Two layers that measure how red, how blue and how pale the middle of each cell is."""
    average = np.eye(3)[:, :, None, None] * np.full((4, 4), 1 / 16)
    contrast = np.array([[1, -1, 0], [0, -1, 1], [0, 1, 0]])
    middle = np.pad(np.full((2, 2), 1 / 4), 1)
    return normalized_layer(average, [0, 0, 0]) + normalized_layer(
        contrast[:, :, None, None] * middle, [0, 0, -BACKGROUND / 255]
    )


def head(classes: int = 3) -> bytes:
    """The layer before [yolo]. Only the middle anchor ever fires."""
    bias, kernel = np.zeros((3, 5 + classes)), np.zeros((3, 5 + classes, 3))
    bias[:, 4:] = -8
    kernel[1, 4] = 13
    kernel[1, 5:8] = 24 * np.eye(3)
    return floats(bias, kernel)


def header(seen: int = 0) -> bytes:
    return struct.pack("<3iQ", 0, 2, 5, seen)


def line_of(text: str) -> str:
    """The number of the line of the clean cfg that holds `text`."""
    return str(CFG[: CFG.index(text)].count("\n") + 1)


WEIGHTS = header() + backbone() + head()
WEIGHTS_SIZE = str(len(WEIGHTS))


@dataclass
class Project:
    """The files of one case, by relative path."""

    files: dict[str, bytes] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)

    @classmethod
    def clean(cls) -> Project:
        project = cls({"net.weights": WEIGHTS}, {"backup"})
        project.put("net.cfg", CFG)
        project.put("obj.data", DATA)
        project.put("obj.names", "".join(f"{name}\n" for name in CLASSES))
        for name in LISTS:
            project.put(name, "".join(f"images/{scene}.png\n" for scene in SCENES))
        for scene in SCENES:
            project.files[f"images/{scene}.png"] = encode(picture(scene), "PNG")
            project.put(f"images/{scene}.txt", labels(scene))
        return project

    def text(self, name: str) -> str:
        return self.files[name].decode()

    def text_files(self) -> list[str]:
        return [name for name in self.files if name.endswith((".txt", ".cfg", ".data", ".names"))]

    def put(self, name: str, text: str, encoding: str = "utf-8") -> None:
        self.files[name] = text.encode(encoding)

    def replace(self, name: str, old: str, new: str) -> None:
        if old not in self.text(name):
            raise ValueError(f"{name} does not hold {old!r}")
        self.put(name, self.text(name).replace(old, new))

    def replace_in_lists(self, old: str, new: str) -> None:
        for name in LISTS:
            self.replace(name, old, new)

    def move(self, old: str, new: str) -> None:
        self.files[new] = self.files.pop(old)

    def move_scene(self, scene: str, image: str, label: str) -> None:
        self.move(f"images/{scene}.png", image)
        self.move(f"images/{scene}.txt", label)
        self.replace_in_lists(f"images/{scene}.png", image)

    def save_as(self, scene: str, suffix: str, data: bytes) -> None:
        self.move_scene(scene, f"images/{scene}{suffix}", f"images/{scene}.txt")
        self.files[f"images/{scene}{suffix}"] = data

    def write(self, root: Path) -> None:
        for folder in self.folders:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, data in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
