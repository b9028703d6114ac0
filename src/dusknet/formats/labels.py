"""Label files: one `class x y w h` line a box, centre and size as fractions of the image."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dusknet import limits
from dusknet.errors import DusknetError, add_location
from dusknet.formats.files import write_text
from dusknet.formats.text import parse_number, quote_excerpt, read_statements
from dusknet.log import WarningCounter

Truth = NDArray[np.float32]
"""Rows of x, y, w, h, class."""

_LABEL_FOLDERS = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
_OVERHANG = 1.05  # annotation tools let a box stick out a little
_THINNEST = 1e-12  # so that an area is above 0 in float32


def find_label_path(image: Path) -> Path:
    """The image's label file: beside it, or else in a `labels` folder that mirrors its own."""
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


def read_labels(path: Path, classes: int | None, tally: WarningCounter) -> Truth:
    """The boxes of a label file. A line that cannot be used is skipped with a warning."""
    rows, lines = [], read_statements(path, limits.LABEL_BYTES)
    if len(lines) > limits.BOXES:
        cause = f"an image may have at most {limits.BOXES} boxes"
        raise DusknetError(cause, path, lines[limits.BOXES].number)
    for number, text in lines:
        try:
            rows.append(_parse_box(text, classes))
        except ValueError as error:
            tally.warn("unusable label lines", add_location(f"{error}; box skipped", path, number))
    return np.array(rows, np.float32).reshape(-1, 5)


def write_labels(path: Path, truth: Truth, decimals: int = 4) -> None:
    lines = (f"{kind:.0f}{''.join(f' {n:.{decimals}f}' for n in box)}\n" for *box, kind in truth)
    write_text(path, "".join(lines))


def _parse_box(text: str, classes: int | None) -> tuple[float, ...]:
    words = text.split()
    if len(words) != 5:
        raise ValueError(f"expected the 5 numbers `class x y w h`, found {quote_excerpt(text)}")
    try:
        kind, x, y, w, h = map(parse_number, words)
    except ValueError:
        hint = " with decimal points, not commas" if "," in text else ""
        raise ValueError(f"expected 5 numbers{hint}, found {quote_excerpt(text)}") from None
    if kind < 0 or not kind.is_integer() or kind >= (classes or 2**20):
        limit = f"from 0 to {classes - 1}" if classes else "a whole number from 0"
        raise ValueError(f"the class is {words[0]}, but must be {limit}")
    if not (0 <= x <= 1 and 0 <= y <= 1 and w <= _OVERHANG and h <= _OVERHANG):
        raise ValueError(f"{quote_excerpt(text)} is not in fractions of the image, from 0 to 1")
    if min(w, h) < _THINNEST:
        raise ValueError(f"{quote_excerpt(text)} has no width or no height")
    return x, y, w, h, kind
