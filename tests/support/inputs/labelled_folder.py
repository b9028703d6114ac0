"""Folders of labelled pictures of the clean project's scenes, in YOLO, VOC and COCO formats."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from support.inputs import clean_project as base
from support.inputs.clean_project import CELL, CLASSES, SIZE, TILE, Project, encode

WIDTH, HEIGHT = 192, 128

# The clean project's scenes and their mirror images, with every tile labelled.
SCENES = base.SCENES | {
    name: tuple(tile._replace(column=3 - tile.column) for tile in tiles)
    for name, tiles in zip(("mist", "hail", "snow", "wind"), base.SCENES.values(), strict=True)
}


class Box(NamedTuple):
    """In pixels."""

    name: str
    left: float
    top: float
    right: float
    bottom: float

    def scaled(self, across: float, down: float) -> Box:
        left, top, right, bottom = self[1:]
        return Box(self.name, left * across, top * down, right * across, bottom * down)

    def centred(self) -> tuple[float, float, float, float]:
        """The centre, the width and the height."""
        left, top, right, bottom = self[1:]
        return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


Boxes = Mapping[str, Sequence[Box]]


def box_around(tile: base.Tile) -> Box:
    left, top = (place * CELL + (CELL - TILE) / 2 for place in (tile.column, tile.row))
    square = Box(CLASSES[tile.kind], left, top, left + TILE, top + TILE)
    return square.scaled(WIDTH / SIZE, HEIGHT / SIZE)


BOXES = {scene: [box_around(tile) for tile in tiles] for scene, tiles in SCENES.items()}


def changed(change: Callable[[Box], Box]) -> dict[str, list[Box]]:
    return {scene: [change(box) for box in boxes] for scene, boxes in BOXES.items()}


def renamed(names: Sequence[str]) -> dict[str, list[Box]]:
    return changed(lambda box: box._replace(name=names[CLASSES.index(box.name)]))


def picture(scene: str, size: tuple[int, int] = (WIDTH, HEIGHT)) -> Image.Image:
    return base.draw(SCENES.get(scene, ())).resize(size, Image.Resampling.NEAREST)


def lines(items: Iterable[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def yolo_line(box: Box, first_class: int = 0) -> str:
    numbers = box.scaled(1 / WIDTH, 1 / HEIGHT).centred()
    return f"{first_class + CLASSES.index(box.name)} " + " ".join(f"{n:.6f}" for n in numbers)


def outline_line(box: Box, points: int) -> str:
    """The ellipse that touches the box's sides, when `points` is a multiple of four."""
    x, y, w, h = box.scaled(1 / WIDTH, 1 / HEIGHT).centred()
    turns = (math.tau * point / points for point in range(points))
    pairs = (f"{x + w / 2 * math.cos(t):.6f} {y + h / 2 * math.sin(t):.6f}" for t in turns)
    return f"{CLASSES.index(box.name)} {' '.join(pairs)}"


def tags(**values: object) -> str:
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def voc_object(box: Box) -> str:
    corners = zip(("xmin", "ymin", "xmax", "ymax"), (f"{n:g}" for n in box[1:]), strict=True)
    return tags(object=tags(name=box.name, difficult=0, bndbox=tags(**dict(corners))))


def rotated_object(name: str, x: float, y: float, w: float, h: float, radians: float) -> str:
    shape = tags(cx=x, cy=y, w=w, h=h, angle=f"{radians:.6f}")
    return tags(object=tags(type="robndbox", name=name, robndbox=shape))


def voc(scene: str, objects: Iterable[str], size: tuple[int, int] = (WIDTH, HEIGHT)) -> str:
    head = tags(filename=f"{scene}.png", size=tags(width=size[0], height=size[1], depth=3))
    return lines(["<annotation>", head, *objects, "</annotation>"])


def coco(boxes: Boxes = BOXES) -> dict[str, Any]:
    numbered = [(number, box) for number, scene in enumerate(boxes, 1) for box in boxes[scene]]
    return {
        "images": [
            {"id": number, "file_name": f"{scene}.png", "width": WIDTH, "height": HEIGHT}
            for number, scene in enumerate(boxes, 1)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": CLASSES.index(box.name) + 1,
                "bbox": [box.left, box.top, *box.centred()[2:]],
                "iscrowd": 0,
            }
            for number, (image, box) in enumerate(numbered, 1)
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)],
    }


@dataclass
class Folder(Project):
    """The files of one case. In a pattern, {} stands for a scene."""

    links: dict[str, str] = field(default_factory=dict)
    pictures: dict[str, str] = field(default_factory=dict)
    """The path of each scene's picture."""
    numbers_classes: bool = False
    """Whether the files put the classes in an order."""

    def add_project(self) -> None:
        """The clean project's clean project."""
        clean = Project.clean()
        self.files, self.folders = clean.files, clean.folders

    def add_pictures(
        self, pattern: str = "set/images/{}.png", scenes: Iterable[str] = SCENES
    ) -> None:
        for scene in scenes:
            self.add_picture(scene, pattern.format(scene), encode(picture(scene), "PNG"))

    def add_picture(self, scene: str, path: str, data: bytes) -> None:
        """In place of any that the scene has."""
        self.files.pop(self.pictures.get(scene, ""), None)
        self.pictures[scene], self.files[path] = path, data

    def add_labels(
        self,
        pattern: str = "set/labels/{}.txt",
        scenes: Iterable[str] = SCENES,
        line: Callable[[Box], str] = yolo_line,
    ) -> None:
        for scene in scenes:
            self.put(pattern.format(scene), lines(map(line, BOXES[scene])))
        self.numbers_classes = True

    def add_yolo(
        self, pattern: str = "set/labels/{}.txt", line: Callable[[Box], str] = yolo_line
    ) -> None:
        self.add_pictures()
        self.add_labels(pattern, line=line)
        self.put("set/classes.txt", lines(CLASSES))

    def add_yaml(self, *settings: str) -> None:
        """In place of any classes.txt."""
        self.files.pop("set/classes.txt", None)
        self.put("set/data.yaml", lines([*settings, f"names: [{', '.join(CLASSES)}]"]))

    def add_voc(
        self,
        boxes: Boxes = BOXES,
        size: tuple[int, int] = (WIDTH, HEIGHT),
        element: Callable[[Box], str] = voc_object,
    ) -> None:
        self.add_pictures("set/JPEGImages/{}.png")
        for scene, each in boxes.items():
            self.put(f"set/Annotations/{scene}.xml", voc(scene, map(element, each), size))

    def add_coco(self, whole: Mapping[str, Any]) -> None:
        self.add_pictures()
        self.put("set/instances.json", json.dumps(whole))
        self.numbers_classes = True

    def write(self, root: Path) -> None:
        super().write(root)
        for name, target in self.links.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).unlink(missing_ok=True)
            (root / name).symlink_to(target, target_is_directory=True)
