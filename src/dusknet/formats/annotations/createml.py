"""CreateML's JSON: a list of images, each with the centres and sizes of its boxes."""

from pathlib import Path
from typing import Any

from dusknet.formats.annotations.base import Annotation, Box, Format, Layout, to_name, to_numbers

CREATEML = Format("CreateML", Layout.CENTRE_AND_SIZE, lists_backgrounds=True)
_IMAGE_KEYS = "image", "imagefilename", "imageFilename"
_BOXES_KEYS = "annotations", "annotation"


def read_createml(document: Any, path: Path) -> list[Annotation] | None:
    first = document[0] if isinstance(document, list) and document else None
    if not (isinstance(first, dict) and first.keys() & _IMAGE_KEYS and first.keys() & _BOXES_KEYS):
        return None
    annotations = []
    for image in document:
        name = str(image[next(filter(image.__contains__, _IMAGE_KEYS), "image")])
        if len(document) > 1:
            annotations.append(Annotation(path, CREATEML, (name,)))
        else:  # labelImg saves a file for each image.
            sidecar = CREATEML._replace(is_sidecar=True, lists_backgrounds=False)
            annotations.append(Annotation(path, sidecar, (path.stem, name)))
        for item in next(filter(None, map(image.get, _BOXES_KEYS)), ()):
            annotations[-1].add_box(_parse_box, item)
    return annotations


def _parse_box(item: Any) -> Box:
    numbers = to_numbers(item["coordinates"][key] for key in ("x", "y", "width", "height"))
    return Box(to_name(item["label"]), numbers)
