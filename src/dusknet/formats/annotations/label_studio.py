"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of the image."""

import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dusknet.formats.annotations.base import (
    Annotation,
    Box,
    Format,
    enclose_points,
    to_name,
    to_number,
    to_numbers,
    to_size,
)
from dusknet.formats.lists import is_image_name

LABEL_STUDIO = Format("Label Studio", in_fractions=True, lists_backgrounds=True)
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-[0-9a-f]{4}){0,3}(-[0-9a-f]{12})?-(?=[^/]+$)")
_URL_PARTS = re.compile(r"^.*\?d=|\?.*$")  # A local file's path follows ?d=, and a token follows ?.


def read_label_studio(document: Any, path: Path) -> list[Annotation] | None:
    tasks = document if isinstance(document, list) else [document]
    if not (tasks and isinstance(tasks[0], dict)):
        return None
    if not (tasks[0].keys() >= {"data", "annotations"} or "annotation_id" in tasks[0]):
        return None
    annotations = []
    for task in tasks:
        if (regions := _list_regions(task)) is None:
            continue
        names = _list_image_names(task.get("data", task))
        size = _get_size(regions[0]) if regions else (0, 0)
        annotations.append(Annotation(path, LABEL_STUDIO, names, size))
        for region in regions:
            annotations[-1].add_box(_parse_box, region)
    return annotations


def _list_regions(task: Any) -> list[Any] | None:
    """Return the regions of a task's last annotation, or None if nobody has labelled it."""
    if "data" in task:
        if not (done := [each for each in task["annotations"] if not each.get("was_cancelled")]):
            return None
        regions: dict[object, Any] = {}
        for number, each in enumerate(done[-1]["result"]):
            # A region's shape and its class may be two results with one id.
            regions.setdefault(each.get("id", number), {}).update(each | each.get("value", {}))
        found = list(regions.values())
    else:
        found = [each for value in task.values() if isinstance(value, list) for each in value]
    return [each for each in found if isinstance(each, dict) and each.keys() & {"x", "points"}]


def _list_image_names(data: Any) -> tuple[str, ...]:
    """Return the image's path, and the same without the prefix that an upload gives its name."""
    paths = (unquote(_URL_PARTS.sub("", each)) for each in data.values() if isinstance(each, str))
    if not (path := next(filter(is_image_name, paths), None)):
        raise ValueError("a task names no image")
    original = _UPLOAD_PREFIX.sub("", path)
    return path, original, original.replace("_", " ")  # An upload turns spaces into underscores.


def _get_size(region: Any) -> tuple[float, float]:
    return to_size(region.get("original_width"), region.get("original_height"))


def _parse_box(region: Any) -> Box:
    names = next((value for key, value in region.items() if key.endswith("labels")), None)
    left, top, right, bottom = enclose_points(region.get("points") or _list_corners(region))
    numbers = left / 100, top / 100, right / 100, bottom / 100
    return Box(to_name(names[0] if names else None), numbers)


def _list_corners(region: Any) -> list[tuple[float, float]]:
    """Return the corners of a rectangle, which is rotated clockwise about its top left corner."""
    x, y, width, height = to_numbers(region[key] for key in ("x", "y", "width", "height"))
    angle, size = math.radians(to_number(region.get("rotation") or 0)), _get_size(region)
    aspect = size[0] / size[1] if size[1] else 1
    cos, sin = math.cos(angle), math.sin(angle)
    return [
        (x + across * cos - down * sin / aspect, y + across * sin * aspect + down * cos)
        for across in (0, width)
        for down in (0, height)
    ]
