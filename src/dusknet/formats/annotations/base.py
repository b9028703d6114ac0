"""The records that every label format is read into, and the helpers that its readers share."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from dusknet.errors import DusknetError
from dusknet.formats.reading import parse_number

Numbers = tuple[float, float, float, float]
MALFORMED = LookupError, TypeError, ValueError, AttributeError, OverflowError
"""What Python raises when a document lacks a part, or holds a value of the wrong type."""

_Item = TypeVar("_Item")


class NotLabels(DusknetError):
    """A file is in none of the label formats. Any other error means that its labels are lost."""


class Layout(Enum):
    """The meaning of a box's four numbers."""

    CORNERS = "left, top, right and bottom"
    CORNER_AND_SIZE = "left, top, width and height"
    CENTRE_AND_SIZE = "centre x, centre y, width and height"
    Y_FIRST = "top, left, bottom and right"
    X_THEN_Y = "left, right, top and bottom"


class Format(NamedTuple):
    """What a format's specification says. The files that people save do not always follow it."""

    name: str
    layout: Layout = Layout.CORNERS
    in_fractions: bool = False
    is_sidecar: bool = False
    """Whether each image has a file of its own, which is named after it."""
    lists_backgrounds: bool = False
    """Whether images without boxes are listed too, so that an unlisted image is not labelled."""
    is_darknet: bool = False


class Box(NamedTuple):
    label: str | int
    """The name of the class, or its number."""
    numbers: Numbers
    flag: Literal["difficult", "crowd"] | None = None
    """Set for a box that is not learned, and that a score ignores."""
    line: int | None = None


@dataclass(slots=True, eq=False)
class Annotation:
    """What the file `source` says about one image."""

    source: Path
    format: Format
    image_names: tuple[str, ...]
    """The names or paths that the image may have, the likeliest first."""
    size: tuple[float, float] = 0, 0
    """The image's width and height, or zeros if they are not stated."""
    split: str = ""
    categories: Mapping[int, str] = field(default_factory=dict)
    """The classes that `source` declares, by number."""
    boxes: list[Box] = field(default_factory=list)
    problems: list[tuple[str, int | None]] = field(default_factory=list)
    """The cause and the line of each box that could not be read."""

    @property
    def group(self) -> Path:
        """The label file, or its folder if each image has a file. Its boxes are judged together."""
        return self.source.parent if self.format.is_sidecar else self.source

    def add_box(self, parse: Callable[[_Item], Box], item: _Item, line: int | None = None) -> None:
        """Add the box that `parse` makes of `item`. If it is malformed, only note why."""
        try:
            box = parse(item)
        except MALFORMED as error:
            number = len(self.boxes) + len(self.problems) + 1
            place = "" if line else f"box {number} of {self.image_names[0]}: "
            self.problems.append((place + describe_malformed(error), line))
        else:
            self.boxes.append(box._replace(line=line) if line else box)


def describe_malformed(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def to_number(value: object) -> float:
    """Convert a number that may be written as text."""
    try:
        number = parse_number(value) if isinstance(value, str) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"expected a number, found {value!r:.60}")
    return number


def to_numbers(values: Iterable[object]) -> Numbers:
    numbers = tuple(map(to_number, values))
    if len(numbers) != 4:
        raise ValueError(f"expected 4 numbers, found {len(numbers)}")
    return numbers


def to_size(width: object, height: object) -> tuple[float, float]:
    """Convert a stated image size. One that makes no sense counts as not stated."""
    try:
        size = to_number(width), to_number(height)
    except ValueError:
        return 0, 0
    return size if min(size) > 0 else (0, 0)


def to_name(value: object) -> str:
    if value is None or not (name := str(value).strip()):
        raise ValueError("it has no class")
    return name


def enclose_points(points: Iterable[Iterable[object]]) -> Numbers:
    """Return the corners of the box around some (x, y) points."""
    if not (pairs := [(to_number(x), to_number(y)) for x, y in points]):
        raise ValueError("it has no points")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated(x: float, y: float, width: float, height: float, radians: float) -> Numbers:
    """Return the corners of the box around a rectangle that is rotated about its centre (x, y)."""
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down
