"""Finding a folder's boxes and class names, in whatever format they are."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np

from dusknet.data.dataset import read_image_labels
from dusknet.errors import DusknetError, located
from dusknet.formats.annotations import Annotated, read_coco, read_voc
from dusknet.formats.images import read_image
from dusknet.formats.labels import Truth, label_path
from dusknet.formats.lists import files_in
from dusknet.formats.text import read_lines
from dusknet.notices import Tally, log

_NAMES_FILES = "classes.txt", "_darknet.labels", "labels.txt"


@dataclass(frozen=True)
class Imported:
    names: list[str]
    labels: dict[Path, Truth]
    converted: list[Path]
    """The images whose labels are in no Darknet label file yet."""


def import_boxes(folder: Path, images: list[Path], names_file: Path | None) -> Imported:
    """Darknet's label files win over the other formats, and are never changed."""
    files = files_in(folder)
    names_file = names_file or _names_file(files)
    names = [line.text for line in read_lines(names_file)] if names_file else []
    with Tally() as tally:
        bare = {image for image in images if not label_path(image).exists()}
        foreign, their_names = _foreign(files, images, tally) if bare or not names else ({}, [])
        names = names or their_names
        converted = [image for image in images if image in bare and image in foreign]
        numbers = {name: number for number, name in enumerate(names)}
        labels = {image: _as_truth(foreign[image], image, numbers, tally) for image in converted}
        for image in images:
            if image not in labels:
                labels[image] = read_image_labels(image, len(names) or None, tally)
    if not any(map(len, labels.values())):
        cause = "holds no boxes in Darknet's, COCO's or VOC's format; for folders of classes, add"
        raise DusknetError(f"{cause} -from classifier", folder)
    if not names:
        classes = 1 + int(max(truth[:, 4].max(initial=0) for truth in labels.values()))
        names = [f"class{number}" for number in range(classes)]
        log.warning(
            located("holds no file of names, so the classes are numbered; see -names", folder)
        )
    return Imported(names, labels, converted)


def _names_file(files: list[Path]) -> Path | None:
    found = [each for each in files if each.suffix == ".names" or each.name in _NAMES_FILES]
    for other in found[1:]:
        if [line.text for line in read_lines(other)] != [
            line.text for line in read_lines(found[0])
        ]:
            raise DusknetError(f"differs from {found[0]}; choose the names with -names", other)
    return next(iter(found), None)


def _foreign(
    files: list[Path], images: list[Path], tally: Tally
) -> tuple[dict[Path, Annotated], list[str]]:
    entries: list[Annotated] = []
    names: list[str] = []
    for path in files:
        if path.suffix.lower() == ".json":
            more, their_names = read_coco(path, tally)
            entries, names = entries + more, names + their_names
        elif path.suffix.lower() == ".xml" and (entry := read_voc(path)):
            entries.append(entry)
    names += sorted({box.name for entry in entries for box in entry.boxes})

    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    found: dict[Path, Annotated] = {}
    for entry in entries:
        named = Path(entry.image.replace("\\", "/"))
        matches = _nearest(by_stem[named.stem], entry.source.parent, named)
        if len(matches) != 1:
            cause = f"{len(matches)} images match {entry.image}, so its boxes are skipped"
            tally.warn("annotations without one image", located(cause, entry.source))
        elif (first := found.setdefault(matches[0], entry)).boxes != entry.boxes:
            cause = f"{first.source} has other boxes for {entry.image}, and those are used"
            tally.warn("images annotated twice", located(cause, entry.source))
    return found, list(dict.fromkeys(names))


def _nearest(images: list[Path], folder: Path, named: Path) -> list[Path]:
    """Of images with one stem, those that end most like the name, and then lie nearest."""

    def closeness(image: Path) -> tuple[int, ...]:
        pairs = (image.parts[::-1], named.parts[::-1]), (image.parts, folder.parts)
        return tuple(len([*takewhile(bool, map(eq, *pair))]) for pair in pairs)

    best = max(map(closeness, images), default=None)
    return [image for image in images if closeness(image) == best]


def _as_truth(entry: Annotated, image: Path, numbers: dict[str, int], tally: Tally) -> Truth:
    size = np.array(entry.size if min(entry.size) > 0 else read_image(image).shape[1::-1])
    rows = []
    for name, *corners in entry.boxes:
        low, high = (np.reshape(corners, (2, 2)) / size).clip(0, 1)
        if name in numbers and math.isfinite(sum(corners)) and (high > low).all():
            rows.append([*(low + high) / 2, *high - low, numbers[name]])
        else:
            flaw = "has no area in the image" if name in numbers else "is not among the names"
            cause = f"the box {name!r} at {corners} in {entry.image} {flaw}; skipped"
            tally.warn("unusable boxes", located(cause, entry.source))
    return np.array(rows, np.float32).reshape(-1, 5)
