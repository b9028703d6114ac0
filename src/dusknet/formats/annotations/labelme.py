"""LabelMe's JSON: a file of shapes for each image."""

import math
from pathlib import Path, PureWindowsPath
from typing import Any

from dusknet.formats.annotations.base import (
    Annotation,
    Box,
    Format,
    enclose_points,
    to_name,
    to_numbers,
    to_size,
)

LABELME = Format("LabelMe", is_sidecar=True)


def read_labelme(document: Any, path: Path) -> list[Annotation] | None:
    if not (isinstance(document, dict) and "shapes" in document):
        return None
    size = to_size(document.get("imageWidth"), document.get("imageHeight"))
    stated = PureWindowsPath(document.get("imagePath") or "").name
    annotation = Annotation(path, LABELME, (path.stem, stated), size)
    for shape in document["shapes"]:
        annotation.add_box(_parse_box, shape)
    return [annotation]


def _parse_box(shape: Any) -> Box:
    kind, points = shape.get("shape_type"), shape["points"]
    if kind in ("point", "points", "line", "linestrip"):
        raise ValueError(f"a {kind} encloses no object")
    if kind == "circle":  # The points are its centre and a point on its edge.
        x, y, edge_x, edge_y = to_numbers(number for point in points for number in point)
        radius = math.hypot(edge_x - x, edge_y - y)
        points = (x - radius, y - radius), (x + radius, y + radius)
    return Box(to_name(shape["label"]), enclose_points(points))
