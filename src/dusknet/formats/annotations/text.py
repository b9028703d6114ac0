"""An image's text file: Darknet's `class x y w h`, or OIDv4's `name left top right bottom`."""

import re
from pathlib import Path

from dusknet.formats.annotations.base import Annotation, Box, Format, Layout, to_numbers
from dusknet.formats.labels import is_outline, parse_label_line, read_label_lines
from dusknet.formats.reading import Line, quote_excerpt

DARKNET = Format(
    "Darknet", Layout.CENTRE_AND_SIZE, in_fractions=True, is_sidecar=True, is_darknet=True
)
DARKNET_OUTLINES = DARKNET._replace(name="Darknet with outlines")
DARKNET_KEYPOINTS = DARKNET._replace(name="Darknet with keypoints", is_darknet=False)
OID = Format("OIDv4", is_sidecar=True)

_NUMBER = r"[-+]?\.?\d[\d.eE+-]*"
_STARTS_WITH_NUMBERS = re.compile(rf"{_NUMBER}[\s,]+{_NUMBER}")
# A name may hold spaces and whole numbers. A decimal in it is a score, or another format's field.
_OID_LINE = re.compile(rf"((?:(?![-+]?\d*\.\d)\S+\s+)+?)((?:{_NUMBER}(?:\s+|$)){{4}})")


def read_darknet(lines: list[Line], path: Path) -> list[Annotation] | None:
    if lines and not any(_STARTS_WITH_NUMBERS.match(line.text) for line in lines):
        return None
    has_outlines = any(is_outline(line.text.split()) for line in lines)
    annotation = Annotation(path, DARKNET_OUTLINES if has_outlines else DARKNET, (path.stem,))
    for number, text in lines:
        annotation.add_box(_parse_darknet_box, text, number)
    return [annotation]


def read_without_keypoints(path: Path) -> Annotation:
    """Read only the box at the start of each line. Its keypoints could pass for an outline."""
    annotation = Annotation(path, DARKNET_KEYPOINTS, (path.stem,))
    for number, text in read_label_lines(path):
        annotation.add_box(_parse_darknet_box, " ".join(text.split()[:5]), number)
    return annotation


def read_oid(lines: list[Line], path: Path) -> list[Annotation] | None:
    if not any(_OID_LINE.fullmatch(line.text) for line in lines):
        return None
    annotation = Annotation(path, OID, (path.stem,))
    for number, text in lines:
        annotation.add_box(_parse_oid_box, text, number)
    return [annotation]


def _parse_darknet_box(text: str) -> Box:
    return Box(*parse_label_line(text))


def _parse_oid_box(text: str) -> Box:
    if not (parts := _OID_LINE.fullmatch(text)):
        raise ValueError(f"expected `name left top right bottom`, found {quote_excerpt(text)}")
    return Box(parts[1].strip(), to_numbers(parts[2].split()))
