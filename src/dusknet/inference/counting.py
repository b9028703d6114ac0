"""Counting the tracked objects that cross a line, by class and direction."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes

# A crossing counts once the box's centre is past the line by this share of the box's size. That is
# far more than a detector's jitter.
_MARGIN = 0.25
_MIN_SIGHTINGS = 3  # Two false detections can make a track that jumps the line.
_MIN_LENGTH = 2
_HIDDEN_TRACKS_KEPT = 10_000


@dataclass(slots=True)
class _Position:
    """Where a track was last seen, in pixels along the line from its start, and across it."""

    along: float
    across: float
    side: bool
    """Whether `across` was positive when the track was last clear of the line."""
    passed_between_ends: bool = False
    """Whether the centre was between the line's ends when it last changed sides."""
    sightings: int = 0


class LineCounter:
    """Counts the boxes whose centres cross the segment X1, Y1, X2, Y2, which is in pixels."""

    def __init__(self, line: Sequence[float]) -> None:
        x1, y1, x2, y2 = self.line = _parse_line(line)
        self._length = math.hypot(x2 - x1, y2 - y1)
        if self._length < _MIN_LENGTH:
            cause = f"the line {_format(self.line)} is too short: give its two ends in pixels"
            raise DusknetError(cause)
        is_level = abs(x2 - x1) >= abs(y2 - y1)
        self.directions = ("up", "down") if is_level else ("left", "right")
        """The two ways to cross, as they look in the picture, whichever end was given first."""
        self.counts: dict[int, dict[str, int]] = {}
        """The crossings so far, by class id and then direction. A class with none is absent."""
        tangent = np.array([x2 - x1, y2 - y1]) / self._length
        normal = np.array([-tangent[1], tangent[0]])
        self._axes = np.stack([tangent, normal * np.sign(normal[int(is_level)])], 1)
        self._positions: OrderedDict[int, _Position] = OrderedDict()

    def update(self, boxes: Boxes, track_ids: NDArray[np.int64]) -> None:
        """Take the next frame's result from `Tracker.update`."""
        self._check_is_in_picture(*boxes.image_size)
        centres, sizes = (boxes.boxes[:, i : i + 2] * boxes.image_size for i in (0, 2))
        alongs, acrosses = ((centres - self.line[:2]) @ self._axes).T
        are_clear = np.abs(acrosses) > _MARGIN * sizes @ np.abs(self._axes[:, 1])
        columns = track_ids, boxes.classes, alongs, acrosses, are_clear
        for row in zip(*(column.tolist() for column in columns), strict=True):
            self._move(*row)
        while len(self._positions) > len(boxes) + _HIDDEN_TRACKS_KEPT:
            self._positions.popitem(last=False)

    def _move(self, track: int, class_id: int, along: float, across: float, is_clear: bool) -> None:
        side = across > 0
        last = self._positions.pop(track, None) or _Position(along, across, side)
        if side != (last.across > 0):
            crossing = last.along + (along - last.along) * last.across / (last.across - across)
            last.passed_between_ends = 0 <= crossing <= self._length
        last.sightings += 1
        if is_clear and side != last.side and last.sightings >= _MIN_SIGHTINGS:
            last.side = side
            if last.passed_between_ends:
                counts = self.counts.setdefault(class_id, dict.fromkeys(self.directions, 0))
                counts[self.directions[side]] += 1
        last.along, last.across = along, across
        self._positions[track] = last

    def _check_is_in_picture(self, width: int, height: int) -> None:
        xs, ys = self.line[::2], self.line[1::2]
        if max(xs) <= 0 or max(ys) <= 0 or min(xs) >= width or min(ys) >= height:
            cause = f"the line {_format(self.line)} is outside the {width}x{height} picture"
            raise DusknetError(cause)


def _parse_line(line: Sequence[float]) -> tuple[float, ...]:
    """Return X1, Y1, X2 and Y2, which may also be given as two points."""
    rule = "a line is four numbers, X1,Y1,X2,Y2"
    try:
        numbers = tuple(np.asarray(line, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        raise DusknetError(f"{rule}, not {line!r}") from None
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise DusknetError(f"{rule}, not {_format(numbers)}")
    return numbers


def _format(line: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in line)
