"""Darknet's label files: one `class x y w h` line for each box, in fractions of the image."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dusknet import limits
from dusknet.errors import DusknetError, add_location
from dusknet.formats.reading import Line, parse_number, quote_excerpt, read_statements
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
    lines, rows = read_label_lines(path), []
    for number, text in lines:
        try:
            rows.append(_parse_box(text, classes))
        except ValueError as error:
            cause = add_location(f"{error}; box skipped", path, number)
            warnings.warn("unusable label lines", cause)
    if any(is_outline(line.text.split()) for line in lines):
        warn_of_outlines(path, warnings)
    if len(distinct := list(dict.fromkeys(rows))) < len(rows):
        warn_of_repeats(path, warnings)
    return np.array(distinct, np.float32).reshape(-1, 5)


def read_label_lines(path: Path) -> list[Line]:
    lines = read_statements(path, limits.LABEL_BYTES)
    if len(lines) > limits.BOXES:
        cause = f"an image may have at most {limits.BOXES} boxes"
        raise DusknetError(cause, path, lines[limits.BOXES].number)
    return lines


def warn_of_outlines(path: Path, warnings: WarningCounter) -> None:
    cause = "holds outlines, and each becomes the box around it"
    warnings.warn("label files with outlines", add_location(cause, path))


def warn_of_repeats(path: Path, warnings: WarningCounter) -> None:
    cause = "repeats boxes, and each counts once"
    warnings.warn("images with repeated boxes", add_location(cause, path))


def write_labels(path: Path, truth: Truth, decimals: int = 4) -> None:
    write_text(path, format_labels(truth, decimals))


def format_labels(truth: Truth, decimals: int) -> str:
    line = "{4:.0f}" + "".join(f" {{{column}:.{decimals}f}}" for column in range(4)) + "\n"
    return "".join(line.format(*row) for row in truth.tolist())


def parse_label_line(text: str) -> tuple[int, tuple[float, float, float, float]]:
    """Return the class, and the centre and size of the box. An outline gives the box around it."""
    words = text.split()
    if not (len(words) == 5 or is_outline(words) or _has_keypoints(words)):
        raise ValueError(f"expected the 5 numbers `class x y w h`, found {quote_excerpt(text)}")
    try:
        class_id, *numbers = map(parse_number, words)
    except ValueError:
        hint = " with decimal points, not commas" if "," in text else ""
        raise ValueError(f"expected 5 numbers{hint}, found {quote_excerpt(text)}") from None
    if not (class_id.is_integer() and 0 <= class_id < limits.CLASSES):
        raise ValueError(f"the class is {words[0]}, but must be a whole number from 0")
    x, y, w, h = numbers[:4]
    if is_outline(words):
        (left, right), (top, bottom) = ((min(n), max(n)) for n in (numbers[::2], numbers[1::2]))
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    return int(class_id), (x, y, w, h)


def is_valid_box(x: float, y: float, w: float, h: float) -> bool:
    return 0 <= x <= 1 and 0 <= y <= 1 and min(w, h) >= _MIN_SIDE and max(w, h) <= _MAX_SIDE


def is_outline(words: list[str]) -> bool:
    """Whether a line holds a class and three points or more, such as a rotated box's corners."""
    return len(words) >= 7 and len(words) % 2 == 1 and not _has_keypoints(words)


def _has_keypoints(words: list[str]) -> bool:
    """Whether a line's box is followed by points that each have a visibility of 0, 1 or 2."""
    if len(words) < 8 or (len(words) - 5) % 3:
        return False
    visibilities = {word.rstrip("0").rstrip(".") or "0" for word in words[7::3]}
    return visibilities <= {"0", "1", "2"} and ("2" in visibilities or len(words) != 11)


def _parse_box(text: str, classes: int | None) -> tuple[float, ...]:
    class_id, (x, y, w, h) = parse_label_line(text)
    if classes and class_id >= classes:
        raise ValueError(f"the class is {class_id}, but must be from 0 to {classes - 1}")
    if min(w, h) < _MIN_SIDE:
        raise ValueError(f"{quote_excerpt(text)} has no width or no height")
    if not is_valid_box(x, y, w, h):
        raise ValueError(f"{quote_excerpt(text)} is not in fractions of the image, from 0 to 1")
    return x, y, w, h, class_id
