"""The one path from label files of any format to each image's boxes.

The steps are: read every label file, match its annotations to images, decide what their numbers
mean, name their classes, choose one annotation for each image, and number the classes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from dusknet import limits
from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError, add_location
from dusknet.formats.annotations.base import Format
from dusknet.formats.annotations.readers import read_annotations
from dusknet.formats.annotations.text import DARKNET_OUTLINES
from dusknet.formats.labels import Truth, is_valid_box, warn_of_outlines, warn_of_repeats
from dusknet.log import WarningCounter
from dusknet.project.class_names import KnownNames
from dusknet.project.import_labels.classes import name_boxes, settle_classes
from dusknet.project.import_labels.conflicts import choose_edit, choose_matches, compute_fingerprint
from dusknet.project.import_labels.geometry import locate_boxes
from dusknet.project.import_labels.label_files import LabelFiles
from dusknet.project.import_labels.match import ImageIndex, Match, group_by, match_images
from dusknet.project.layout import FolderContents
from dusknet.project.manifest import ConvertedFile

_Value = TypeVar("_Value")
_MIN_SIDE = 1e-6  # Label files are written with six decimals.


class Origin(NamedTuple):
    """Where an image's boxes come from."""

    source: Path
    format: Format
    split_hints: tuple[str, ...]
    """Words that may name the image's split, from its label files' contents and paths."""
    fingerprint: int
    is_darknet: bool
    """Whether Darknet would read the same boxes from `source`."""


@dataclass
class ImportedLabels:
    names: list[str]
    labels: dict[Path, Truth] = field(default_factory=dict)
    origins: dict[Path, Origin] = field(default_factory=dict)
    difficult: dict[Path, Truth] = field(default_factory=dict)
    """The boxes that VOC marks as difficult, which are not among `labels`."""
    ignored: dict[Path, Truth] = field(default_factory=dict)
    """The difficult boxes, and COCO's crowds."""
    unusable: set[Path] = field(default_factory=set)
    """The images whose labels cannot be used. They are no background either."""

    def select(self, images: Mapping[Path, Path]) -> "ImportedLabels":
        """Return the labels of some images. `images` maps their new paths to the present ones."""

        def take(table: dict[Path, _Value]) -> dict[Path, _Value]:
            return {new: table[old] for new, old in images.items() if old in table}

        return ImportedLabels(
            self.names,
            take(self.labels),
            take(self.origins),
            take(self.difficult),
            take(self.ignored),
            {new for new, old in images.items() if old in self.unusable},
        )


def import_boxes(contents: FolderContents, index: ImageIndex, known: KnownNames) -> ImportedLabels:
    """Read the label files among `contents`, and return the boxes of the images that they label."""
    with WarningCounter() as warnings:
        files = LabelFiles(contents, index, warnings)
        files.drop_keypoints([*contents.files, *known.by_file])
        matches = match_images(files.annotations, index, warnings)
        edits = dict(_read_edits(contents))
        everything = [*matches, *edits]
        _warn_of_problems(everything, warnings)
        if not any(match.annotation.boxes for match in everything):
            raise files.explain_no_boxes(matches)
        locate_boxes(everything, warnings)
        first_names = name_boxes(everything, known, contents.folder, warnings)

        candidates = group_by(matches, lambda match: match.image)
        chosen = choose_matches(candidates, warnings)
        for edit, converted in edits.items():
            chosen[edit.image] = choose_edit(edit, chosen.get(edit.image), converted)
        usable = [match for match in chosen.values() if match.is_usable]
        names, class_ids = settle_classes(usable, first_names, known, warnings)

        imported = ImportedLabels(names)
        for match in usable:
            rivals = candidates.get(match.image, [])
            _add_boxes(imported, match, rivals, class_ids, warnings)
            imported.origins[match.image] = _make_origin(match, rivals, class_ids, contents.folder)
        imported.unusable = (files.unreadable.keys() | chosen.keys()) - imported.labels.keys()
        for image in sorted(imported.unusable - chosen.keys()):
            warnings.warn("images left out", f"{files.unreadable[image]}; {image.name} is left out")
    if not any(map(len, imported.labels.values())):
        raise DusknetError("holds no boxes that can be used", contents.folder)
    return imported


def _read_edits(contents: FolderContents) -> Iterator[tuple[Match, ConvertedFile]]:
    """Yield the converted files that were edited or whose source is gone."""
    files, images = set(contents.files), set(contents.images)
    for manifest in contents.manifests:
        for image, converted in manifest.labels.items():
            if image not in images or not converted.path.is_file():
                continue
            if converted.source not in files or converted.is_edited():
                (annotation,) = read_annotations(converted.path)
                # Boxes are judged by format, so this keeps our files apart from the user's.
                annotation.format = annotation.format._replace(name=manifest.paths.data.name)
                annotation.categories = manifest.get_numbering()
                yield Match(annotation, image), converted


def _warn_of_problems(matches: list[Match], warnings: WarningCounter) -> None:
    for match in matches:
        annotation = match.annotation
        for cause, line in annotation.problems:
            message = add_location(f"{cause}; box skipped", annotation.source, line)
            warnings.warn("unreadable boxes", message)
        if annotation.problems and not annotation.boxes:
            match.is_usable = False
        if annotation.format is DARKNET_OUTLINES:
            warn_of_outlines(annotation.source, warnings)


def _add_boxes(
    imported: ImportedLabels,
    match: Match,
    candidates: list[Match],
    class_ids: Mapping[str, int],
    warnings: WarningCounter,
) -> None:
    image = match.image
    by_flag = _make_truth(match, class_ids, warnings)
    imported.labels[image] = by_flag.get(None, NO_BOXES)
    # A Darknet file cannot mark the boxes to ignore, so those of another format still count.
    if not any(by_flag):
        for other in candidates:
            if other.is_usable and any(box.flag for box in other.annotation.boxes):
                by_flag = _make_truth(other, class_ids, warnings)
    if ignored := [truth for flag, truth in by_flag.items() if flag]:
        imported.ignored[image] = np.concatenate(ignored)
        imported.difficult[image] = by_flag.get("difficult", NO_BOXES)


def _make_origin(
    match: Match, candidates: list[Match], class_ids: Mapping[str, int], folder: Path
) -> Origin:
    annotation, hints = match.annotation, []
    # With all.json beside train.json and val.json, a file that is not used may tell the split.
    for each in (other.annotation for other in candidates if not other.is_doubtful):
        own_name = [] if each.format.is_sidecar else [each.source.stem]
        hints += [each.split, *own_name, *reversed(each.source.parts[len(folder.parts) : -1])]
    fingerprint, is_darknet = compute_fingerprint(match), _is_darknet(match, class_ids)
    return Origin(annotation.source, annotation.format, tuple(hints), fingerprint, is_darknet)


def _is_darknet(match: Match, class_ids: Mapping[str, int]) -> bool:
    """Whether `detector train` would read the same boxes from the match's own file."""
    if not match.annotation.format.is_darknet or match.is_reinterpreted:
        return False
    rows = zip(match.annotation.boxes, match.names, match.corners.tolist(), strict=True)
    return all(
        is_valid_box(*box.numbers) and (match.is_numbered or class_ids.get(name) == box.label)
        for box, name, (left, top, right, bottom) in rows
        if name is not None and left < right and top < bottom
    )


def _make_truth(
    match: Match, class_ids: Mapping[str, int], warnings: WarningCounter
) -> dict[str | None, Truth]:
    """Return an image's boxes without repeats, by their flag."""
    source, rows = match.annotation.source, []
    if len(match.names) > limits.BOXES:
        cause = f"has {len(match.names)} boxes for {match.image.name}"
        raise DusknetError(f"{cause}, but an image may have at most {limits.BOXES}", source)
    for box, name, corners in zip(
        match.annotation.boxes, match.names, match.corners.tolist(), strict=True
    ):
        if name is None:
            continue
        left, top, right, bottom = corners
        width, height = right - left, bottom - top
        class_id = int(box.label) if match.is_numbered else class_ids.get(name)
        if class_id is None or min(width, height) < _MIN_SIDE:
            flaw = "is not among the names" if class_id is None else "is empty or out of bounds"
            cause = f"the box {name!r} at {list(box.numbers)} in {match.image.name} {flaw}"
            warnings.warn("unusable boxes", add_location(f"{cause}; skipped", source, box.line))
            continue
        rows.append((box.flag, (left + width / 2, top + height / 2, width, height, class_id)))
        if box.flag == "crowd":
            cause = f"the box {name!r} in {match.image.name} is a crowd, so it is not learned"
            warnings.warn("crowds", add_location(cause, source))
    if len(distinct := dict.fromkeys(rows)) < len(rows):
        warn_of_repeats(source, warnings)
    return {
        flag: np.array([row for _, row in each], np.float32)
        for flag, each in group_by(distinct, lambda row: row[0]).items()
    }
