"""CVAT's XML: one file for a set of images, or for the frames of a video."""

import math
from pathlib import Path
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

CVAT = Format("CVAT", lists_backgrounds=True)


def read_cvat(root: Element, path: Path) -> list[Annotation] | None:
    if root.tag != "annotations":
        return None
    declared = root.findall("meta//labels/label/name")
    categories = dict(enumerate(to_name(each.text) for each in declared))
    images = []
    for image in root.findall("image"):
        name, size = image.attrib["name"], to_size(image.get("width"), image.get("height"))
        images.append(Annotation(path, CVAT, (name,), size, image.get("subset", ""), categories))
        for shape in image:
            if shape.tag != "tag":  # A tag describes the whole image.
                images[-1].add_box(_parse_box, shape)

    frames: dict[str, Annotation] = {}
    size = to_size(*(root.findtext(f"meta//original_size/{key}") for key in ("width", "height")))
    for track in root.findall("track"):
        for shape in track.findall("*[@frame]"):
            name = f"frame_{int(shape.attrib['frame']):06}"
            frame = frames.setdefault(name, Annotation(path, CVAT, (name,), size, "", categories))
            if shape.get("outside") != "1":
                shape.set("label", track.attrib["label"])
                frame.add_box(_parse_box, shape)
    return [*images, *frames.values()]


def _parse_box(shape: Element) -> Box:
    return Box(to_name(shape.get("label")), _read_corners(shape))


def _read_corners(shape: Element) -> Numbers:
    def read(*keys: str) -> Numbers:
        return to_numbers(shape.attrib[key] for key in keys)

    angle = math.radians(to_number(shape.get("rotation", 0)))
    match shape.tag:
        case "box":
            left, top, right, bottom = corners = read("xtl", "ytl", "xbr", "ybr")
            centre = (left + right) / 2, (top + bottom) / 2
            return enclose_rotated(*centre, right - left, bottom - top, angle) if angle else corners
        case "polygon":
            return enclose_points(pair.split(",") for pair in shape.attrib["points"].split(";"))
        case "ellipse":
            x, y, radius_x, radius_y = read("cx", "cy", "rx", "ry")
            across = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
            down = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
            return x - across, y - down, x + across, y + down
        case "mask":
            left, top, width, height = read("left", "top", "width", "height")
            return left, top, left + width, top + height
    raise ValueError(f"<{shape.tag}> encloses no object")
