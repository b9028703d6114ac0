"""Darknet's label files: one `class x y w h` line for each box, in fractions of the image."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dusknet import limits
from dusknet.errors import DusknetError, add_location
from dusknet.formats.reading import parse_number, quote_excerpt, read_statements
from dusknet.formats.writing import write_text
from dusknet.log import WarningCounter

Truth = NDArray[np.float32]
"""An image's labelled boxes, as rows of centre x, centre y, width, height and class id."""

_LABEL_FOLDERS = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
_MAX_SIDE = 1.05  # Annotation tools let a box extend a little beyond the image.
_MIN_SIDE = 1e-12  # A thinner box could have an area of 0 in float32.


def find_label_path(image: Path) -> Path:
    """Return the label file's path: beside the image, or with `images/` changed to `labels/`."""
    beside = image.with_suffix(".txt")
    if beside.exists():
        return beside
    parts = beside.parts
    mirrors = [
        Path(*parts[:depth], _LABEL_FOLDERS[parts[depth]], *parts[depth + 1 :])
        for depth in reversed(range(len(parts) - 1))
        if parts[depth] in _LABEL_FOLDERS
    ]
    existing = (path for path in mirrors if path.exists())
    planned = (path for path in mirrors if path.parent.is_dir())
    return next(existing, None) or next(planned, beside)


def read_labels(path: Path, classes: int | None, warnings: WarningCounter) -> Truth:
    """Read the boxes of a label file. A line that cannot be used is skipped with a warning."""
    lines = read_statements(path, limits.LABEL_BYTES)
    if len(lines) > limits.BOXES:
        cause = f"an image may have at most {limits.BOXES} boxes"
        raise DusknetError(cause, path, lines[limits.BOXES].number)
    rows = []
    for number, text in lines:
        try:
            rows.append(_parse_box(text, classes))
        except ValueError as error:
            cause = add_location(f"{error}; box skipped", path, number)
            warnings.warn("unusable label lines", cause)
    return np.array(rows, np.float32).reshape(-1, 5)


def write_labels(path: Path, truth: Truth, decimals: int = 4) -> None:
    lines = (f"{row[4]:.0f}{''.join(f' {n:.{decimals}f}' for n in row[:4])}\n" for row in truth)
    write_text(path, "".join(lines))


def _parse_box(text: str, classes: int | None) -> tuple[float, ...]:
    words = text.split()
    if len(words) != 5:
        raise ValueError(f"expected the 5 numbers `class x y w h`, found {quote_excerpt(text)}")
    try:
        class_id, x, y, w, h = map(parse_number, words)
    except ValueError:
        hint = " with decimal points, not commas" if "," in text else ""
        raise ValueError(f"expected 5 numbers{hint}, found {quote_excerpt(text)}") from None
    if class_id < 0 or not class_id.is_integer() or class_id >= (classes or 2**20):
        limit = f"from 0 to {classes - 1}" if classes else "a whole number from 0"
        raise ValueError(f"the class is {words[0]}, but must be {limit}")
    if not (0 <= x <= 1 and 0 <= y <= 1 and w <= _MAX_SIDE and h <= _MAX_SIDE):
        raise ValueError(f"{quote_excerpt(text)} is not in fractions of the image, from 0 to 1")
    if min(w, h) < _MIN_SIDE:
        raise ValueError(f"{quote_excerpt(text)} has no width or no height")
    return x, y, w, h, class_id
