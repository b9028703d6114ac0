"""Importing a folder's boxes and class names from any supported label format.

To add a label format, write its parser in formats/annotations.py and call it from
`_read_annotations` here. This module then matches the annotations to images and converts the boxes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from dusknet.data.datasets import read_image_labels
from dusknet.errors import DusknetError, add_location
from dusknet.formats.annotations import Annotation, read_coco, read_voc
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import StoredImage, inspect_image
from dusknet.formats.labels import Truth, find_label_path
from dusknet.formats.reading import UNDECODED, check_decoded, read_lines, read_statements, read_text
from dusknet.log import WarningCounter, log

_NAMES_FILES = "classes.txt", "_darknet.labels", "labels.txt"
YAML_SUFFIXES = ".yaml", ".yml"
_NAMES_KEY = re.compile(r"""(?m)(^|[{,]\s*)["']?names["']?\s*:""")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_get_stem = attrgetter("stem")


@dataclass(frozen=True)
class ImportedLabels:
    names: list[str]
    labels: dict[Path, Truth]
    converted: list[Path]
    """The images whose boxes came from COCO or VOC, and that have no Darknet label file yet."""
    sources: dict[Path, Path]
    """The COCO or VOC file that annotates each image."""
    difficult: dict[Path, Truth]
    """The boxes that VOC marks as difficult, which are not among `labels`."""
    ignored: dict[Path, Truth]
    """The difficult boxes, and COCO's crowds."""


def import_boxes(
    folder: Path,
    files: list[Path],
    images: list[Path],
    names: list[str],
    default_names: Sequence[str] = (),
) -> ImportedLabels:
    """Return each image's boxes. An existing Darknet label file overrides the other formats.

    The classes are `names`, or else those of the annotations, or else `default_names`.
    """
    labels, converted, difficult, ignored = {}, [], {}, {}
    with WarningCounter() as warnings:
        annotations, annotated_names = _read_annotations(files, images, warnings)
        names = names or annotated_names
        if default_names and not names:
            names = list(default_names)
            log.warning(add_location("holds no file of names, so the model's are assumed", folder))
        class_ids = {name: number for number, name in enumerate(names)}
        label_files = {image: find_label_path(image) for image in images}
        _check_label_files_differ(label_files, annotations)
        for image, own in label_files.items():
            entry, imported = annotations.get(image), None
            if entry:
                imported, difficult[image] = _convert_to_truth(entry, image, class_ids, warnings)
                ignored[image] = difficult[image]
            if entry and entry.crowds:
                crowds = replace(entry, boxes=entry.crowds)
                ignored[image], _ = _convert_to_truth(crowds, image, class_ids, warnings)
            if imported is not None and not own.exists():
                labels[image] = imported
                converted.append(image)
                continue
            existing = labels[image] = read_image_labels(image, len(names) or None, warnings)
            if entry and imported is not None and sorted(imported[:, 4]) != sorted(existing[:, 4]):
                cause = f"has other classes than {entry.source}, and is used"
                message = add_location(f"{cause}; delete it to convert again", own)
                warnings.warn("label files that disagree", message)
    if not any(map(len, labels.values())):
        cause = "holds no boxes in Darknet's, COCO's or VOC's format; for folders of classes, add"
        raise DusknetError(f"{cause} -from classifier", folder)
    if not names:
        classes = 1 + int(max(truth[:, 4].max(initial=0) for truth in labels.values()))
        names = [f"class{number}" for number in range(classes)]
        cause = "holds no file of names, so the classes are numbered; see -names"
        log.warning(add_location(cause, folder))
    sources = {image: entry.source for image, entry in annotations.items()}
    return ImportedLabels(names, labels, converted, sources, difficult, ignored)


def find_class_names(files: list[Path]) -> list[str]:
    lists = [(path, names) for path in files if (names := _read_names_if_any(path))]
    for path, names in lists[1:]:
        if names != lists[0][1]:
            raise DusknetError(f"differs from {lists[0][0]}; choose the names with -names", path)
    return lists[0][1] if lists else []


def read_class_names(path: Path) -> list[str]:
    """Read class names from a text file, a YAML file's `names`, or a .data file's names file."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return _read_yaml_names(path)
    if path.suffix.lower() == ".data":
        path = DataFile(path).find_file("names", "labels")
    if names := [line.text for line in read_lines(path)]:
        return names
    raise DusknetError("holds no names", path)


def parse_split_name(*names: str) -> str | None:
    """Return "train", "val" or "test", from the first of `names` that contains such a word."""
    return next((match[1].lower() for name in names if (match := _SPLIT.search(name))), None)


def _check_label_files_differ(label_files: dict[Path, Path], annotated: Container[Path]) -> None:
    """Refuse images such as dog.png and dog.jpg, which would share one Darknet label file."""
    owners: dict[Path, Path] = {}
    for image, path in label_files.items():
        other = owners.setdefault(path, image)
        if other != image and (image in annotated or other in annotated or path.exists()):
            cause = f"would share the label file {path} with {other}; rename or remove one of them"
            raise DusknetError(cause, image)


def _read_annotations(
    files: list[Path], images: list[Path], warnings: WarningCounter
) -> tuple[dict[Path, Annotation], list[str]]:
    """Read every annotation file. Return each image's annotation, and the class names."""
    entries: list[Annotation] = []
    names: list[str] = []
    for path in files:
        try:
            if path.suffix.lower() == ".json":
                more, annotated_names = read_coco(path, warnings)
                entries += more
                names += annotated_names
            elif path.suffix.lower() == ".xml" and (entry := read_voc(path)):
                entries.append(entry)
        except DusknetError as error:
            warnings.warn("unreadable annotation files", f"{error}; skipped")
    names += sorted({box.name for entry in entries for box in entry.boxes})

    index = _ImageIndex(images)
    choices = [(entry, _find_candidates(entry, index)) for entry in entries]
    by_image: dict[Path, Annotation] = {}
    # Match unambiguous annotations first, since dog.png.xml could label dog.png.jpg or dog.png.
    for entry, candidates in sorted(choices, key=lambda choice: len(choice[1])):
        free = [matches for matches in candidates if matches[0] not in by_image]
        matches, named = (free or candidates or [[]])[0], entry.image or entry.source.stem
        if len(matches) != 1:
            cause = f"{len(matches)} images match {named}, so its boxes are skipped"
            warnings.warn("annotations without one image", add_location(cause, entry.source))
        elif (first := by_image.setdefault(matches[0], entry)).boxes != entry.boxes:
            cause = f"{first.source} has other boxes for {named}, and those are used"
            warnings.warn("images annotated twice", add_location(cause, entry.source))
    return by_image, list(dict.fromkeys(names))


class _ImageIndex:
    """A set of images that can be filtered by any property of their paths, such as the stem.

    The images are grouped once for each property, so a lookup stays fast if many share a name.
    """

    def __init__(self, images: list[Path]) -> None:
        self.images = images
        self._groups: dict[Hashable, dict[object, _ImageIndex]] = {}

    def select(self, key: Callable[..., object], value: object, *args: int) -> "_ImageIndex | None":
        """Return the images for which `key(image, *args)` is `value`, or None if there are none."""
        if (key, args) not in self._groups:
            groups = defaultdict(list)
            for image in self.images:
                groups[key(image, *args)].append(image)
            self._groups[key, args] = {each: _ImageIndex(group) for each, group in groups.items()}
        return self._groups[key, args].get(value)


def _get_part(image: Path, position: int) -> str | None:
    parts = image.parts
    return parts[position] if -len(parts) <= position < len(parts) else None


def _get_split(image: Path) -> str | None:
    return parse_split_name(*image.parent.parts[::-1])


def _find_candidates(entry: Annotation, index: _ImageIndex) -> list[list[Path]]:
    """Return groups of images that `entry` may annotate, best first. Images in a group are tied."""
    source, named = entry.source, Path(entry.image.replace("\\", "/"))
    groups = [index.select(_get_stem, named.stem)]
    if not any(groups) and source.suffix.lower() == ".xml":
        groups = [index.select(_get_stem, source.stem), index.select(_get_part, source.stem, -1)]
    return [_select_nearest(group, source, named) for group in groups if group]


def _select_nearest(group: _ImageIndex, source: Path, named: Path) -> list[Path]:
    """Among images with the same stem, keep those whose paths best match the annotation."""
    # Narrow by the annotated image path, then by `source`'s folders, then by train, val or test.
    from_the_end = [(-1 - n, part) for n, part in enumerate(reversed(named.parts))]
    for parts in from_the_end, list(enumerate(source.parts)):
        for position, part in parts:
            if len(group.images) == 1 or not (alike := group.select(_get_part, part, position)):
                break
            group = alike
    return (group.select(_get_split, parse_split_name(source.stem)) or group).images


def _convert_to_truth(
    entry: Annotation, image: Path, class_ids: dict[str, int], warnings: WarningCounter
) -> tuple[Truth, Truth]:
    """Return the regular boxes and the difficult ones, as fractions of the upright image."""
    stored = inspect_image(image)
    regular: list[list[float]] = []
    difficult: list[list[float]] = []
    for box in entry.boxes:
        name, corners = box.name, [box.left, box.top, box.right, box.bottom]
        low, high = _normalize_corners(np.reshape(corners, (2, 2)), entry.size, stored)
        if name in class_ids and math.isfinite(sum(corners)) and (high > low).all():
            rows = difficult if box.difficult else regular
            rows.append([*(low + high) / 2, *high - low, class_ids[name]])
        else:
            flaw = "has no area in the image" if name in class_ids else "is not among the names"
            cause = f"the box {name!r} at {corners} in {image.name} {flaw}; skipped"
            warnings.warn("unusable boxes", add_location(cause, entry.source))
    truth, difficult_truth = (np.array(rows, np.float32) for rows in (regular, difficult))
    return truth.reshape(-1, 5), difficult_truth.reshape(-1, 5)


def _normalize_corners(
    corners: NDArray[np.float64], size: tuple[float, float], stored: StoredImage
) -> NDArray[np.float64]:
    """Convert a box's two corners from pixels to fractions of the image that `read_image` gives.

    `size` is the image size that the labelling tool recorded. If its width and height are swapped,
    the tool showed the image in another orientation, so the box is rotated to match.
    """
    upright = stored.size[::-1] if stored.orientation.transpose else stored.size
    points = (corners / (size if min(size) > 0 else upright)).clip(0, 1)
    if size != upright[::-1] or size == upright:
        return points
    if stored.orientation.transpose:  # The labelling tool ignored the EXIF tag.
        return np.sort(abs(np.array(stored.orientation[1:]) - points[:, ::-1]), 0)
    if stored.pillow_orientation.transpose:
        # The labelling tool rotated the image by its XMP metadata, which dusknet ignores.
        return np.sort(abs(np.array(stored.pillow_orientation[1:]) - points)[:, ::-1], 0)
    return points


def _read_names_if_any(path: Path) -> list[str]:
    """Return a names file's class names, or [] for any other file, such as unrelated YAML."""
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES and _NAMES_KEY.search(read_text(path)):
        return _read_yaml_names(path)
    if suffix == ".names" or path.name in _NAMES_FILES:
        return [line.text for line in read_lines(path)]
    return []


def read_yaml(path: Path) -> dict[str, object]:
    """Read a YAML file's keys and values. Every scalar is left as text."""
    # Replace invalid UTF-8 bytes, because PyYAML rejects them even inside a comment.
    text = UNDECODED.sub(_REPLACEMENT, read_text(path))
    try:
        document = yaml.load(text, yaml.BaseLoader)  # BaseLoader leaves "no" and "1" as text.
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise DusknetError(f"is not valid YAML: {error.problem}", path, line) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise DusknetError(f"is not valid YAML: {str(error).splitlines()[0]}", path) from None
    return document if isinstance(document, dict) else {}


def _read_yaml_names(path: Path) -> list[str]:
    names = read_yaml(path).get("names")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(n and isinstance(n, str) for n in names)):
        cause = "needs `names:` with a list of names, or with a name for each number from 0"
        raise DusknetError(cause, path)
    if any(_REPLACEMENT in name for name in names):
        for statement in read_statements(path):
            check_decoded(statement, path)
    return names
