"""Choosing among several label files that describe one image.

A file with boxes comes before one without, and then a newer file before an older one.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from zlib import crc32

import numpy as np

from dusknet.errors import DusknetError, add_location
from dusknet.formats.labels import find_label_path
from dusknet.log import WarningCounter
from dusknet.project.import_labels.classes import fold_name
from dusknet.project.import_labels.match import Match, group_by
from dusknet.project.manifest import ConvertedFile

_SAME_TIME_SECONDS = 2  # Files that were copied or unpacked together differ by less.
_SAME_BOX_PIXELS = 1.5  # Converters differ in whether they count pixels from 0 or from 1.


@dataclass
class _Coverage:
    """What a label file labels, or all label files of one kind in a folder."""

    images: set[Path] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)


_Coverages = dict[tuple[Path, str], _Coverage]


def choose_matches(
    candidates: Mapping[Path, list[Match]], warnings: WarningCounter
) -> dict[Path, Match]:
    """Return the annotation to use for each image."""
    coverages: _Coverages = defaultdict(_Coverage)
    for match in (each for rivals in candidates.values() for each in rivals if each.names):
        coverage = coverages[_get_key(match)]
        coverage.images.add(match.image)
        coverage.classes.update(map(fold_name, filter(None, match.names)))

    @cache
    def covers_most(new: tuple[Path, str], old: tuple[Path, str]) -> bool:
        images = coverages[old].images
        return 2 * len(images & coverages[new].images) > len(images)

    def is_correction(empty: Match, rivals: list[Match]) -> bool:
        """Whether `empty` is from a newer version of the labels, which has deleted the boxes."""
        return all(
            _is_clearly_newer(empty, other) and covers_most(_get_key(empty), _get_key(other))
            for other in rivals
            if other.annotation.boxes
        )

    chosen = {}
    for image, matches in candidates.items():
        rivals = [each for each in matches if not each.is_doubtful] or matches
        rivals = [each for each in rivals if each.is_usable] or rivals
        rivals = [each for each in rivals if each.annotation.boxes or is_correction(each, rivals)]
        chosen[image] = _choose(rivals, coverages, warnings) if len(rivals) > 1 else rivals[0]
    return chosen


def _choose(candidates: list[Match], coverages: _Coverages, warnings: WarningCounter) -> Match:
    best, *others = map(_merge, group_by(candidates, lambda each: each.annotation.source).values())
    own = find_label_path(best.image)
    for other in others:
        if _are_alike(best, other):
            best = other if other.annotation.source == own else best
            continue
        if own not in (best.annotation.source, other.annotation.source):
            _check_classes_overlap(best, other, coverages)
        best, loser = _rank(best, other, own)
        cause = f"has other boxes for {best.image.name} than {loser.annotation.source}, and is used"
        warnings.warn("images labelled twice", add_location(cause, best.annotation.source))
    return best


def choose_edit(edit: Match, source: Match | None, converted: ConvertedFile) -> Match:
    """Choose between a converted file and the image's other labels, by which of them changed."""
    if source is None or not source.is_usable:
        return edit
    if not converted.is_edited():
        return source
    if compute_fingerprint(source) == converted.fingerprint:
        return edit
    if source.annotation.boxes and not _are_alike(edit, source):
        cause = f"was edited, and its source {source.annotation.source} has changed too"
        remedy = "make the edit in the source, and delete this file"
        raise DusknetError(f"{cause}; {remedy}", edit.annotation.source)
    return source if source.annotation.boxes else edit


def compute_fingerprint(match: Match) -> int:
    """Return a checksum of the boxes that depends neither on their order nor on class ids."""
    annotation, rows = match.annotation, np.rint(match.corners * 10_000).astype("<i4", "C")
    labels = (box.label for box in annotation.boxes)
    names = (n if isinstance(n, str) else annotation.categories.get(n, str(n)) for n in labels)
    return sum(crc32(row, crc32(name.encode())) for name, row in zip(names, rows, strict=True))


def _are_alike(first: Match, second: Match) -> bool:
    return _contains(first, second) and _contains(second, first)


def _contains(whole: Match, part: Match) -> bool:
    """Whether `whole` has each box of `part`, apart from empty, difficult and crowd ones."""
    tolerance = _SAME_BOX_PIXELS * max(whole.pixel, part.pixel)
    rows = group_by(range(len(whole.names)), lambda row: fold_name(whole.names[row] or ""))
    corners = {name: whole.corners[each] for name, each in rows.items()}
    for box, name, own in zip(part.annotation.boxes, part.names, part.corners, strict=False):
        if name and not box.flag and (own[2:] > own[:2]).all():
            others = corners.get(fold_name(name))
            if others is None or abs(others - own).max(1).min() > tolerance:
                return False
    return True


def _rank(first: Match, second: Match, own: Path) -> tuple[Match, Match]:
    """Return the winner and the loser of two annotations that differ. `own` is Darknet's file."""
    older, newer = sorted((first, second), key=_get_time)
    darknets = [each for each in (older, newer) if each.annotation.source == own]
    is_text = all(each.annotation.source.suffix == ".txt" for each in (older, newer))
    is_clearly_newer = _is_clearly_newer(newer, older)
    if darknets and (is_text or not is_clearly_newer):  # Other text files may be predictions.
        return darknets[0], newer if darknets[0] is older else older
    if is_clearly_newer or _contains(newer, older):
        return newer, older
    if _contains(older, newer):
        return older, newer
    cause = f"has other boxes for {first.image.name} than {older.annotation.source}"
    remedy = "neither is newer, so move one of them out of the folder"
    raise DusknetError(f"{cause}; {remedy}", newer.annotation.source)


def _check_classes_overlap(first: Match, second: Match, coverages: _Coverages) -> None:
    """Raise if two sources label different classes, since choosing one would lose the other's."""
    one, other = (coverages[_get_key(each)].classes for each in (first, second))
    is_renamed = np.array_equal(first.corners, second.corners)
    if one and other and one.isdisjoint(other) and not is_renamed:
        cause = f"labels other classes in {first.image.name} than {first.annotation.source}"
        remedy = "merge the two, or move one of them out of the folder"
        raise DusknetError(f"{cause}; {remedy}", second.annotation.source)


def _get_key(match: Match) -> tuple[Path, str]:
    return match.annotation.group, match.annotation.source.suffix


def _is_clearly_newer(first: Match, second: Match) -> bool:
    return _get_time(first) - _get_time(second) > _SAME_TIME_SECONDS


def _get_time(match: Match) -> float:
    return match.annotation.source.stat().st_mtime


def _merge(entries: list[Match]) -> Match:
    """Join the entries of a file that lists an image more than once."""
    first, *others = entries
    if others:
        first.annotation.boxes = [box for each in entries for box in each.annotation.boxes]
        first.corners = np.concatenate([each.corners for each in entries])
        first.names = [name for each in entries for name in each.names]
    return first
