"""COCO's JSON: lists of images, annotations and categories, which refer to each other by id."""

import math
import re
from pathlib import Path
from typing import Any

from dusknet.formats.annotations.base import (
    Annotation,
    Box,
    Format,
    Layout,
    NotLabels,
    Numbers,
    enclose_points,
    enclose_rotated,
    to_name,
    to_number,
    to_numbers,
    to_size,
)

COCO = Format("COCO", Layout.CORNER_AND_SIZE, lists_backgrounds=True)
_USED_KEYS = "image_id", "category_id", "bbox", "iscrowd", "attributes", "score"
_OUTPUT_NAME = re.compile(r"(?i)pred|result|detect|infer|output")
_WHOLE_NUMBER = re.compile(r"\s*(-?\d+)(\.0*)?\s*")


def read_coco(document: Any, path: Path) -> list[Annotation] | None:
    if not (isinstance(document, dict) and document.keys() >= {"images", "annotations"}):
        return None
    items = [each if isinstance(each, dict) else {} for each in document["annotations"]]
    # Scores alone do not tell, since labels that a model suggested often keep them.
    if _OUTPUT_NAME.search(path.stem) and items and all(map(_has_score, items)):
        raise NotLabels("holds a model's predictions, with their scores", path)
    names = _read_categories(document.get("categories") or [], items)
    numbered = dict(sorted((key, name) for key, name in names.items() if isinstance(key, int)))

    def parse_box(item: Any) -> Box:
        key = _parse_id(item["category_id"])
        is_crowd = str(item.get("iscrowd")).lower() in ("1", "1.0", "true")
        label = key if isinstance(key, int) else names[key]
        return Box(label, _read_numbers(item), "crowd" if is_crowd else None)

    images: dict[int | str, Annotation] = {}
    for each in document["images"]:
        name, size = str(each["file_name"]), to_size(each.get("width"), each.get("height"))
        entry = Annotation(path, COCO, (name,), size, categories=numbered)
        if (first := images.setdefault(_parse_id(each["id"]), entry)).image_names != (name,):
            raise ValueError(f"{first.image_names[0]} and {name} both have the id {each['id']}")
    for each in items:
        key = _parse_id(each.get("image_id"))
        if key not in images:
            images[key] = Annotation(path, COCO, (f"image_id {key}",), categories=numbered)
        images[key].add_box(parse_box, each)
    return list(images.values())


def drop_unused_keys(item: dict[str, Any]) -> dict[str, Any]:
    """Shrink an annotation while the file is parsed. Outlines are most of a large file's memory."""
    if not (item.get("bbox") and "image_id" in item):
        return item
    return {key: item[key] for key in _USED_KEYS if key in item}


def _read_categories(categories: list[Any], items: list[Any]) -> dict[int | str, str]:
    """Return the class names by id. Some tools list a supercategory too, which is left out."""
    if nameless := [each for each in categories if each.get("name") in (None, "")]:
        raise ValueError(f"the category {nameless[0].get('id')} has no name")
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    used = {_parse_id(each.get("category_id")) for each in items}
    names: dict[int | str, str] = {}
    for each in categories:
        key, name = _parse_id(each["id"]), to_name(each["name"])
        if (key in used or name not in parents) and names.setdefault(key, name) != name:
            raise ValueError(f"the categories {names[key]} and {name} both have the id {key}")
    return names


def _has_score(item: dict[str, Any]) -> bool:
    return isinstance(score := item.get("score"), float) and 0 < score < 1


def _read_numbers(item: Any) -> Numbers:
    outlines = item.get("segmentation")
    if not item.get("bbox") and outlines and isinstance(outlines, list):
        flat = [number for outline in outlines for number in outline]
        left, top, right, bottom = enclose_points(zip(flat[::2], flat[1::2], strict=False))
        return left, top, right - left, bottom - top
    x, y, width, height = numbers = to_numbers(item["bbox"])
    attributes = item.get("attributes")
    if not (isinstance(attributes, dict) and attributes.get("rotation")):  # CVAT writes this.
        return numbers
    angle = math.radians(to_number(attributes["rotation"]))
    left, top, right, bottom = enclose_rotated(x + width / 2, y + height / 2, width, height, angle)
    return left, top, right - left, bottom - top


def _parse_id(value: object) -> int | str:
    """Return the same id for 7, 7.0 and "7"."""
    if isinstance(value, int):
        return value
    whole = _WHOLE_NUMBER.fullmatch(str(value))
    return int(whole[1]) if whole else str(value)
