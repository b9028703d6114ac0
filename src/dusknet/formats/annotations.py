"""Readers for other tools' label formats: COCO's JSON and Pascal VOC's XML.

To add a label format, write a parser here that returns an `Annotation` for each image, and call it
from `_read_annotations` in project/import_labels.py. Darknet's own format is in labels.py.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dusknet.errors import DusknetError, add_location
from dusknet.formats.reading import parse_number, read_bytes, read_lines
from dusknet.log import WarningCounter

_COCO_KEYS = {"images", "annotations", "categories"}


class NamedBox(NamedTuple):
    """A box in pixels, with the name of its class."""

    name: str
    left: float
    top: float
    right: float
    bottom: float
    difficult: bool = False
    """Whether VOC marks the object as difficult. mAP ignores such objects."""


@dataclass
class Annotation:
    """The boxes that the annotation file `source` gives for one image."""

    source: Path
    image: str
    """The image's file name, or "" if the image must be found by the stem of `source`."""
    size: tuple[float, float]
    """The image's width and height, or zeros if `source` does not give them."""
    boxes: list[NamedBox] = field(default_factory=list)
    crowds: list[NamedBox] = field(default_factory=list)
    """COCO's boxes around many objects. They are not learned, and COCO's AP ignores them."""


def read_coco(path: Path, warnings: WarningCounter) -> tuple[list[Annotation], list[str]]:
    """Return the annotations and the class names in id order. Both are empty for non-COCO JSON."""
    try:
        document = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        read_lines(path)  # This raises a more helpful error if the encoding is at fault.
        line = getattr(error, "lineno", None)
        raise DusknetError(f"is not valid JSON: {error}", path, line) from None
    if not (isinstance(document, dict) and document.keys() >= _COCO_KEYS):
        return [], []
    try:
        return _parse_coco(document, path, warnings)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a wrong value ({error})"
        raise DusknetError(f"is in COCO's format, but {cause}", path) from None


def read_voc(path: Path) -> Annotation | None:
    """Read the annotation of one image. Return None for an XML file that is not VOC's."""
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        read_lines(path)  # This raises a more helpful error if the encoding is at fault.
        line, _ = getattr(error, "position", (None, None))
        raise DusknetError(f"is not valid XML: {error}", path, line) from None
    if root.tag != "annotation":
        return None

    def read_number(parent: ElementTree.Element, key: str, default: str = "") -> float:
        text = parent.findtext(key) or default
        try:
            return parse_number(text.strip())
        except ValueError:
            raise DusknetError(f"<{key}> must be a number, not {text!r}", path) from None

    boxes = []
    for each in root.findall("object"):
        left, top, right, bottom = (
            read_number(each, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
        name = each.findtext("name", "").strip()
        boxes.append(NamedBox(name, left, top, right, bottom, difficult))
    size = read_number(root, "size/width", "0"), read_number(root, "size/height", "0")
    # <filename> goes stale when files are renamed, so use it only if it matches the XML's name.
    named = PureWindowsPath(root.findtext("filename", "").strip())
    is_current = named.suffix and path.stem in (named.stem, named.name)
    return Annotation(path, named.as_posix() if is_current else "", size, boxes)


def _parse_coco(
    document: Any, path: Path, warnings: WarningCounter
) -> tuple[list[Annotation], list[str]]:
    categories = document["categories"]
    names = {each["id"]: str(each["name"]) for each in categories}
    boxes: dict[object, list[NamedBox]] = defaultdict(list)
    crowds: dict[object, list[NamedBox]] = defaultdict(list)
    for each in document["annotations"]:
        if is_crowd := each.get("iscrowd"):
            cause = f"annotation {each.get('id')} is a crowd; skipped"
            warnings.warn("crowds", add_location(cause, path))
            if not each.get("bbox"):  # A crowd may have only a mask.
                continue
        x, y, w, h = map(float, each["bbox"])
        box = NamedBox(names[each["category_id"]], x, y, x + w, y + h)
        (crowds if is_crowd else boxes)[each["image_id"]].append(box)
    images = []
    for each in document["images"]:
        size = float(each.get("width", 0)), float(each.get("height", 0))
        name, image_id = str(each["file_name"]), each["id"]
        images.append(Annotation(path, name, size, boxes.pop(image_id, []), crowds[image_id]))
    for unlisted in boxes:
        cause = f"image_id {unlisted} is not among the images; its boxes are skipped"
        warnings.warn("images that are not listed", add_location(cause, path))
    # Some tools list a supercategory among the classes. Drop it unless a box has that class.
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    unused_parents = parents - {box.name for image in images for box in image.boxes}
    return images, [name for _, name in sorted(names.items()) if name not in unused_parents]
