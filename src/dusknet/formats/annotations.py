"""Boxes in other tools' formats: COCO's JSON and Pascal VOC's XML."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dusknet.errors import DusknetError, add_location
from dusknet.formats.files import read_bytes
from dusknet.formats.text import parse_number, read_lines
from dusknet.log import WarningCounter


class NamedBox(NamedTuple):
    """In pixels."""

    name: str
    left: float
    top: float
    right: float
    bottom: float
    difficult: bool = False
    """VOC's mark for an object that counts neither as found nor as missed."""


@dataclass
class Annotated:
    source: Path
    image: str
    """As the source names it, or empty if the source's own name has to tell."""
    size: tuple[float, float]
    """Zero where the source does not tell."""
    boxes: list[NamedBox] = field(default_factory=list)


def read_coco(path: Path, tally: WarningCounter) -> tuple[list[Annotated], list[str]]:
    """The images, and the class names by id. Both are empty for any other JSON file."""
    try:
        whole = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        read_lines(path)  # raises a more helpful error if the encoding is at fault
        line = getattr(error, "lineno", None)
        raise DusknetError(f"is not valid JSON: {error}", path, line) from None
    if not (isinstance(whole, dict) and {"images", "annotations", "categories"} <= whole.keys()):
        return [], []
    try:
        return _coco_images(whole, path, tally)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a wrong value ({error})"
        raise DusknetError(f"is in COCO's format, but {cause}", path) from None


def _coco_images(
    whole: Any, path: Path, tally: WarningCounter
) -> tuple[list[Annotated], list[str]]:
    names = {each["id"]: str(each["name"]) for each in whole["categories"]}
    boxes = defaultdict(list)
    for each in whole["annotations"]:
        if each.get("iscrowd"):
            tally.warn(
                "crowds", add_location(f"annotation {each.get('id')} is a crowd; skipped", path)
            )
            continue
        x, y, w, h = map(float, each["bbox"])
        boxes[each["image_id"]].append(NamedBox(names[each["category_id"]], x, y, x + w, y + h))
    images = []
    for each in whole["images"]:
        size = float(each.get("width", 0)), float(each.get("height", 0))
        images.append(Annotated(path, str(each["file_name"]), size, boxes.pop(each["id"], [])))
    for unlisted in boxes:
        cause = f"image_id {unlisted} is not among the images; its boxes are skipped"
        tally.warn("images that are not listed", add_location(cause, path))
    # Some tools list a parent of all the classes as a class.
    parents = {
        each.get("supercategory")
        for each in whole["categories"]
        if each.get("supercategory") != each["name"]
    }
    idle = parents - {box.name for image in images for box in image.boxes}
    return images, [names[number] for number in sorted(names) if names[number] not in idle]


def read_voc(path: Path) -> Annotated | None:
    """None for any other XML file. The image is the one that shares the file's name."""
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        read_lines(path)  # raises a more helpful error if the encoding is at fault
        line, _ = getattr(error, "position", (None, None))
        raise DusknetError(f"is not valid XML: {error}", path, line) from None
    if root.tag != "annotation":
        return None

    def number(parent: ElementTree.Element, key: str, default: str = "") -> float:
        text = parent.findtext(key) or default
        try:
            return parse_number(text.strip())
        except ValueError:
            raise DusknetError(f"<{key}> must be a number, not {text!r}", path) from None

    boxes = []
    for each in root.findall("object"):
        left, top, right, bottom = (
            number(each, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
        name = each.findtext("name", "").strip()
        boxes.append(NamedBox(name, left, top, right, bottom, difficult))
    size = number(root, "size/width", "0"), number(root, "size/height", "0")
    # <filename> goes stale when files are renamed, so it counts only if it fits this file's name.
    named = PureWindowsPath(root.findtext("filename", "").strip())
    fits = named.suffix and path.stem in (named.stem, named.name)
    return Annotated(path, named.as_posix() if fits else "", size, boxes)
