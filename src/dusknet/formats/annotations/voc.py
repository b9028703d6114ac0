"""Pascal VOC's XML: a file for each image, with upright boxes, rotated ones or polygons."""

from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from dusknet.formats.annotations.base import (
    Annotation,
    Box,
    Format,
    Numbers,
    enclose_points,
    enclose_rotated,
    to_name,
    to_number,
    to_numbers,
    to_size,
)

VOC = Format("Pascal VOC", is_sidecar=True)
_CORNERS = "xmin", "ymin", "xmax", "ymax"


def read_voc(root: Element, path: Path) -> list[Annotation] | None:
    if root.tag != "annotation":
        return None
    size = to_size(root.findtext("size/width"), root.findtext("size/height"))
    stated = PureWindowsPath(root.findtext("filename", "").strip()).name
    annotation = Annotation(path, VOC, (path.stem, stated), size)
    for each in root.findall("object"):
        annotation.add_box(_parse_box, each)
    return [annotation]


def _parse_box(item: Element) -> Box:
    is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    name = to_name(item.findtext("name"))
    return Box(name, _read_corners(item), "difficult" if is_difficult else None)


def _read_corners(item: Element) -> Numbers:
    if (shape := item.find("robndbox")) is not None:
        keys = "cx", "cy", "w", "h", "angle"
        return enclose_rotated(*(to_number(shape.findtext(key)) for key in keys))
    if (shape := item.find("bndbox")) is not None and shape.find("xmin") is not None:
        return to_numbers(map(shape.findtext, _CORNERS))
    if shape is None and (shape := item.find("polygon")) is None:
        raise KeyError("bndbox")
    xs, ys = ([each.text for each in shape.iter() if each.tag[0] == axis] for axis in "xy")
    return enclose_points(zip(xs, ys, strict=True))
