"""Deciding what the numbers of boxes mean, from all the boxes of a source together.

Converters often write fractions for pixels, corners for sizes, or a wrong image size. The format's
own reading is replaced only if it puts many boxes outside their images, and another reading puts
almost none there.
"""

import math
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, add_location
from dusknet.formats.annotations.base import Format, Layout
from dusknet.formats.images import Orientation, StoredImage, inspect_image
from dusknet.log import WarningCounter
from dusknet.project.import_labels.match import Match, group_by

Array = NDArray[np.float64]
_Size = tuple[float, float]
_Mismatch = Literal["resized", "swapped", "turned", "tagged"]
"""How the size in a label file differs from the image's.

resized: it is larger or smaller.
swapped: its width and height are swapped, for no known reason.
turned: they are swapped, and the image's orientation tag explains that.
tagged: no size is stated, and the image has a tag that swaps them.
"""

_UNITS = {True: "fractions of the image", False: "pixels"}
_COMMON_LAYOUTS = Layout.CORNERS, Layout.CORNER_AND_SIZE, Layout.CENTRE_AND_SIZE
_RARE_LAYOUTS = Layout.Y_FIRST, Layout.X_THEN_Y
_COLUMNS_OF_CORNERS = {
    Layout.CORNERS: [0, 1, 2, 3],
    Layout.Y_FIRST: [1, 0, 3, 2],
    Layout.X_THEN_Y: [0, 2, 1, 3],
}
_MAX_FRACTION = 1.5  # Numbers up to this are fractions, since as pixels they would be no box.
_MARGIN = 0.02  # A box may pass the edge by this fraction of the image, and still count as inside.
_OVERHANG = 0.2  # A box overhangs if more than this fraction of its width or height is outside.
_MAX_SIDE = 1.5  # A box with a side this many times the image's has a mistyped number.
_BOXES_FOR_EVIDENCE = 8
_ASPECT_TOLERANCE = 0.005


class _Threshold(NamedTuple):
    boxes: int
    share: float


# The format's own layout is doubted if a count of boxes reaches both numbers of its threshold.
_MANY_WHOLLY_OUTSIDE = _Threshold(3, 0.08)
_MANY_OVERHANGING = _Threshold(5, 0.1)
_MANY_MISFITS = _Threshold(3, 0.25)  # A misfit overhangs, or has its corners reversed.
_ALWAYS_MANY_MISFITS = 20


class _Frame(NamedTuple):
    """The image as a labelling tool may have shown it."""

    size: _Size
    turn: Orientation = Orientation()
    """How to turn that image into the upright one that `read_image` gives."""


class _Frames(NamedTuple):
    """The frame in which an image's boxes were most likely drawn, and the one other candidate."""

    mismatch: _Mismatch | None
    likely: _Frame
    other: _Frame


def locate_boxes(matches: list[Match], warnings: WarningCounter) -> None:
    """Set the `corners` of each match. Raise if most of a source's boxes cannot be placed."""
    with_boxes = [match for match in matches if match.annotation.boxes]
    for form, of_format in group_by(with_boxes, lambda match: match.annotation.format).items():
        sources = group_by(of_format, _get_source)
        for match in of_format:
            match.corners = np.array([box.numbers for box in match.annotation.boxes], np.float64)
        in_fractions: dict[Match, bool] = {}
        for source in sources.values():
            in_fractions |= _find_units(source, form)
        for unit, alike in group_by(of_format, in_fractions.__getitem__).items():
            frames = {match: _list_frames(match, unit) for match in alike}
            # A source with few boxes, such as a validation set, follows the others of its format.
            fitting = _find_layouts(alike, frames, form.layout)
            usual = fitting[0] if len(fitting) == 1 else form.layout
            for path, group in group_by(alike, _get_source).items():
                _Source(path, len(sources[path]), frames, warnings).locate(group, form, unit, usual)


class _Source:
    """A label file, or a folder that has a label file for each image."""

    def __init__(
        self, path: Path, images: int, frames: dict[Match, _Frames], warnings: WarningCounter
    ) -> None:
        self._path, self._images, self._frames, self._warnings = path, images, frames, warnings

    def locate(self, group: list[Match], form: Format, in_fractions: bool, usual: Layout) -> None:
        """Set the `corners` of `group`. `usual` is the layout of all sources of its format."""
        unit = _UNITS[in_fractions]
        # A Darknet file that holds pixels may order them in any way, so no layout is assumed.
        has_no_usual_layout = form.in_fractions and not in_fractions and usual is form.layout
        layouts = _find_layouts(group, self._frames, None if has_no_usual_layout else usual)
        if len(layouts) != 1:
            choice = ", or else ".join(layout.value for layout in layouts)
            remedy = f"save them as {form.layout.value} in {_UNITS[form.in_fractions]}"
            cause = f"the boxes could be {choice}, in {unit}; {remedy}"
            if not layouts:
                cause = f"many boxes leave their images if they are {form.layout.value} in {unit}"
                cause += "; were the images resized after labelling?"
            self._give_up(group, cause)
            return
        (layout,) = layouts
        for match in group:
            match.corners = _to_corners(match.corners, layout)
        if not in_fractions and self._are_percentages(group):
            in_fractions, unit = True, "percent of the image"
            for match in group:
                match.corners /= 100
                self._frames[match] = _list_frames(match, in_fractions)
        if (layout, in_fractions) != (form.layout, form.in_fractions) or "percent" in unit:
            reading = f"{layout.value} in {unit}"
            self._report_reading(group, f"the boxes are read as {reading}, since only that fits")
        for mismatch, alike in group_by(group, lambda match: self._frames[match].mismatch).items():
            self._fit_frames(alike, mismatch, in_fractions)

    def _are_percentages(self, group: list[Match]) -> bool:
        """Whether boxes with decimals fill the first 100 x 100 pixels of larger images."""
        corners = np.concatenate([match.corners for match in group])
        if len(corners) < _BOXES_FOR_EVIDENCE or not (corners % 1).any():
            return False
        low, high = corners[:, :2].min(0), corners[:, 2:].max(0)
        fills = low.max() < 30 and high.min() > 70 and high.max() < 100 * (1 + _MARGIN)
        return fills and all(max(self._frames[match].likely.size) > 150 for match in group)

    def _fit_frames(
        self, group: list[Match], mismatch: _Mismatch | None, in_fractions: bool
    ) -> None:
        """Choose the frame that the boxes fit, and convert them to fractions of the image."""
        likely = [self._frames[match].likely for match in group]
        other = [self._frames[match].other for match in group]
        if mismatch:
            corners = np.concatenate([match.corners for match in group])
            sizes = [_repeat(group, [frame.size for frame in each]) for each in (likely, other)]
            misfits, other_misfits = (_is_outside(corners / each).sum() for each in sizes)
            other_is_better = misfits > max(4 * other_misfits, len(corners) / 10)
            if mismatch == "swapped" and misfits >= other_misfits:
                cause = "the stated width and height are swapped, or else the images were turned"
                self._give_up(group, f"{cause} after labelling; correct the one or the other")
                return
            shrinkage = np.median(sizes[1][:, 2:].prod(1) / sizes[0][:, 2:].prod(1))
            if not other_misfits and shrinkage < 0.3 and len(corners) >= _BOXES_FOR_EVIDENCE:
                cause = "the boxes fit both the images and the far larger size that is stated"
                self._give_up(group, f"{cause}; correct that size, or restore the images")
                return
            if other_is_better:
                likely = other
            if other_is_better or mismatch == "swapped":
                cause = "the boxes fit the images' true size, so the stated size is ignored"
                if mismatch == "tagged":
                    cause = "the boxes fit the images as stored, before their tags turn them"
                self._report_reading(group, cause)
        for match, frame in zip(group, likely, strict=True):
            if min(frame.size) > 0:
                match.corners = _to_upright(match.corners, frame, in_fractions)
                match.pixel = match.pixel if in_fractions else 1 / min(frame.size)
            else:
                match.is_usable = False
                cause = "cannot be decoded, so it is left out"
                self._warnings.warn("unreadable images", add_location(cause, match.image))

    def _report_reading(self, group: list[Match], cause: str) -> None:
        for match in group:
            match.is_reinterpreted = True
        self._warnings.warn(
            "sources that depart from their format", self._add_location(group, cause)
        )

    def _give_up(self, group: list[Match], cause: str) -> None:
        """Stop if the doubt concerns most of the source. Otherwise leave out those images."""
        if 2 * len(group) > self._images:
            raise DusknetError(self._add_location(group, cause))
        for match in group:
            match.is_usable = False
            message = f"{match.image} is left out, because {cause}"
            self._warnings.warn("images left out", add_location(message, match.annotation.source))

    def _add_location(self, group: list[Match], cause: str) -> str:
        first = group[0].annotation.source
        if len(group) == 1 or first == self._path:
            return add_location(cause, first)
        return f"{first} and {len(group) - 1} more in its folder: {cause}"


def _get_source(match: Match) -> Path:
    return match.annotation.group


def _find_units(source: list[Match], form: Format) -> dict[Match, bool]:
    """Return whether each image's boxes are in fractions. Two tools may have filled one folder."""
    if form.in_fractions:
        return {each: not _is_most(each.corners[:, 2:].min(1) > _MAX_FRACTION) for each in source}
    small = {each: _is_most(each.corners.max(1) <= _MAX_FRACTION) for each in source}
    if _is_most(np.array([*small.values()])):
        return small
    # Among boxes in pixels, one from (0, 0) to (1, 1) is a stray click and not the whole image.
    return {each: small[each] and bool((each.corners % 1).any()) for each in source}


def _is_most(flags: NDArray[np.bool_]) -> bool:
    return bool(2 * flags.sum() > len(flags))


def _list_frames(match: Match, in_fractions: bool) -> _Frames:
    stated = match.annotation.size
    if in_fractions and not all(stated):
        return _Frames(None, _Frame((1, 1)), _Frame((1, 1)))
    frames = _compare_sizes(stated, inspect_image(match.image))
    if in_fractions:
        whole = frames.likely._replace(size=(1, 1))
        return _Frames(None, whole, whole)
    return frames


def _compare_sizes(stated: _Size, stored: StoredImage) -> _Frames:
    tag, by_pillow = stored.orientation, stored.pillow_orientation
    width, height = upright = stored.size[::-1] if tag.transpose else stored.size
    if not all(stated):
        unturned = _Frame(stored.size, tag) if tag.transpose else _Frame(upright)
        return _Frames("tagged" if tag.transpose else None, _Frame(upright), unturned)
    if stated == upright or not all(upright):
        return _Frames(None, _Frame(stated), _Frame(stated))
    aspect = stated[0] / stated[1]
    is_same = math.isclose(aspect, width / height, rel_tol=_ASPECT_TOLERANCE)
    if is_same or not math.isclose(aspect, height / width, rel_tol=_ASPECT_TOLERANCE):
        return _Frames("resized", _Frame(stated), _Frame(upright))
    if tag.transpose:  # The labelling tool ignored the EXIF tag.
        return _Frames("turned", _Frame(stated, tag), _Frame(stated[::-1]))
    if by_pillow.transpose:  # The tool turned the image by its XMP metadata, which dusknet ignores.
        back = Orientation(True, by_pillow.mirror_y, by_pillow.mirror_x)
        return _Frames("turned", _Frame(stated, back), _Frame(stated[::-1]))
    return _Frames("swapped", _Frame(stated[::-1]), _Frame(stated))


def _find_layouts(
    group: list[Match], frames: dict[Match, _Frames], expected: Layout | None
) -> list[Layout]:
    """Return `expected`, or if many boxes do not fit it, the layouts that they do fit."""
    numbers = np.concatenate([match.corners for match in group])
    likely = _repeat(group, [frames[match].likely.size for match in group])
    other = _repeat(group, [frames[match].other.size for match in group])
    known = likely.min(1) > 0
    numbers, sizes = numbers[known], np.maximum(likely, other)[known]

    def read(layout: Layout) -> Array:
        return _to_corners(numbers, layout) / sizes

    def find_fitting(allowed_misfits: int) -> list[Layout]:
        for layouts in _COMMON_LAYOUTS, _RARE_LAYOUTS:
            misfits = (_is_reversed(each) | _is_outside(each) for each in map(read, layouts))
            if fitting := [*compress(layouts, (each.sum() <= allowed_misfits for each in misfits))]:
                return fitting
        return []

    if expected is None:
        return find_fitting(len(numbers) // 100)
    as_written = read(expected)
    misfits = int((_is_reversed(as_written) | _overhangs(as_written)).sum())
    # Boxes that were dragged from another corner are sound once their corners are in order.
    corners = _sort_corners(as_written)
    overhanging = _overhangs(corners)
    wholly_outside = (corners[:, :2].max(1) >= 1) | (corners[:, 2:].min(1) <= 0)
    are_lost = _is_many(wholly_outside.sum(), len(corners), _MANY_WHOLLY_OUTSIDE)
    is_doubted = (
        are_lost
        or misfits >= _ALWAYS_MANY_MISFITS
        or _is_many(misfits, len(corners), _MANY_MISFITS)
        or _is_many(overhanging.sum(), len(corners), _MANY_OVERHANGING)
    )
    if not is_doubted:
        return [expected]
    if fitting := find_fitting(misfits // 10):
        return fitting
    return [] if are_lost or _is_most(overhanging) else [expected]


def _is_many(count: int, total: int, threshold: _Threshold) -> bool:
    return count >= max(threshold.boxes, threshold.share * total)


def _repeat(group: list[Match], sizes: list[_Size]) -> Array:
    """Return the width, height, width and height of each box's image."""
    return np.repeat(np.tile(np.array(sizes, float), 2), [len(each.corners) for each in group], 0)


def _to_corners(numbers: Array, layout: Layout) -> Array:
    if layout in _COLUMNS_OF_CORNERS:
        return numbers[:, _COLUMNS_OF_CORNERS[layout]]
    size = numbers[:, 2:]
    low = numbers[:, :2] - size / 2 if layout is Layout.CENTRE_AND_SIZE else numbers[:, :2]
    return np.concatenate([low, low + size], 1)


def _sort_corners(corners: Array) -> Array:
    return np.sort(corners.reshape(-1, 2, 2), 1).reshape(-1, 4)


def _is_reversed(corners: Array) -> NDArray[np.bool_]:
    return (corners[:, 2:] - corners[:, :2]).min(1) < 0


def _is_outside(corners: Array) -> NDArray[np.bool_]:
    return abs(corners - 0.5).max(1) > 0.5 + _MARGIN


def _overhangs(corners: Array) -> NDArray[np.bool_]:
    low, high = corners[:, :2], corners[:, 2:]
    return _is_outside(corners) & (np.maximum(-low, high - 1) > _OVERHANG * (high - low)).any(1)


def _to_upright(corners: Array, frame: _Frame, in_fractions: bool) -> Array:
    """Return ordered corners in fractions of the upright image, and clipped to it.

    A box that is huge or smaller than a pixel is in another unit than the rest, and becomes empty.
    """
    points = corners.reshape(-1, 2, 2)
    sides = abs(points[:, 1] - points[:, 0])
    is_wrong = (sides / frame.size).max(1) > _MAX_SIDE
    if not in_fractions:
        is_wrong |= corners.max(1) <= 1
    points = (points / frame.size).clip(0, 1)
    points[is_wrong] = 0
    if frame.turn.transpose:
        points = abs(np.array(frame.turn[1:]) - points[..., ::-1])
    return _sort_corners(points)
