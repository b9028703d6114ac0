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
from dusknet.formats.images import stored_size
from dusknet.formats.labels import Truth, label_path
from dusknet.notices import Tally, log
from dusknet.tasks.creating.splitting import split_named

# The EXIF orientations that swap x and y, and which of the two they then mirror.
_TURNS = {5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


@dataclass(frozen=True)
class Imported:
    names: list[str]
    labels: dict[Path, Truth]
    converted: list[Path]
    """The images whose labels are in no Darknet label file yet."""
    sources: dict[Path, Path]
    """The file in another format that labels an image."""


def import_boxes(folder: Path, files: list[Path], images: list[Path], names: list[str]) -> Imported:
    """Darknet's label files win over the other formats, and are never changed."""
    labels, converted = {}, []
    with Tally() as tally:
        foreign, their_names = _foreign(files, images, tally)
        names = names or their_names
        numbers = {name: number for number, name in enumerate(names)}
        for image in images:
            entry, own = foreign.get(image), label_path(image)
            theirs = None if entry is None else _as_truth(entry, image, numbers, tally)
            if theirs is not None and not own.exists():
                labels[image] = theirs
                converted.append(image)
                continue
            ours = labels[image] = read_image_labels(image, len(names) or None, tally)
            if entry and theirs is not None and sorted(theirs[:, 4]) != sorted(ours[:, 4]):
                cause = (
                    f"has other classes than {entry.source}, and is used; delete it to convert anew"
                )
                tally.warn("label files that disagree", located(cause, own))
    if not any(map(len, labels.values())):
        cause = "holds no boxes in Darknet's, COCO's or VOC's format; for folders of classes, add"
        raise DusknetError(f"{cause} -from classifier", folder)
    if not names:
        classes = 1 + int(max(truth[:, 4].max(initial=0) for truth in labels.values()))
        names = [f"class{number}" for number in range(classes)]
        cause = "holds no file of names, so the classes are numbered; see -names"
        log.warning(located(cause, folder))
    return Imported(names, labels, converted, {image: e.source for image, e in foreign.items()})


def _foreign(
    files: list[Path], images: list[Path], tally: Tally
) -> tuple[dict[Path, Annotated], list[str]]:
    entries: list[Annotated] = []
    names: list[str] = []
    for path in files:
        try:
            if path.suffix.lower() == ".json":
                more, their_names = read_coco(path, tally)
                entries, names = entries + more, names + their_names
            elif path.suffix.lower() == ".xml" and (entry := read_voc(path)):
                entries.append(entry)
        except DusknetError as error:
            tally.warn("unreadable annotation files", f"{error}; skipped")
    names += sorted({box.name for entry in entries for box in entry.boxes})

    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    found: dict[Path, Annotated] = {}
    for entry in entries:
        named = Path(entry.image.replace("\\", "/"))
        matches = _nearest(
            by_stem[named.stem] or by_stem[Path(named.stem).stem], entry.source, named
        )
        if len(matches) != 1:
            cause = f"{len(matches)} images match {entry.image}, so its boxes are skipped"
            tally.warn("annotations without one image", located(cause, entry.source))
        elif (first := found.setdefault(matches[0], entry)).boxes != entry.boxes:
            cause = f"{first.source} has other boxes for {entry.image}, and those are used"
            tally.warn("images annotated twice", located(cause, entry.source))
    return found, list(dict.fromkeys(names))


def _nearest(images: list[Path], source: Path, named: Path) -> list[Path]:
    """Of images with one stem, those most like the name, nearest the source, and of its split."""

    def closeness(image: Path) -> tuple[int, ...]:
        pairs = (image.parts[::-1], named.parts[::-1]), (image.parts, source.parts)
        shared = (len([*takewhile(bool, map(eq, *pair))]) for pair in pairs)
        return *shared, split_named(*image.parent.parts[::-1]) == split_named(source.stem)

    best = max(map(closeness, images), default=None)
    return [image for image in images if closeness(image) == best]


def _as_truth(entry: Annotated, image: Path, numbers: dict[str, int], tally: Tally) -> Truth:
    stored, orientation = stored_size(image)
    upright = stored[::-1] if orientation in _TURNS else stored
    size = entry.size if min(entry.size) > 0 else upright
    unturned = size == stored != upright  # the labelling tool took no notice of the EXIF tag
    rows = []
    for name, *corners in entry.boxes:
        points = (np.reshape(corners, (2, 2)) / size).clip(0, 1)
        low, high = np.sort(abs(_TURNS[orientation] - points[:, ::-1]), 0) if unturned else points
        if name in numbers and math.isfinite(sum(corners)) and (high > low).all():
            rows.append([*(low + high) / 2, *high - low, numbers[name]])
        else:
            flaw = "has no area in the image" if name in numbers else "is not among the names"
            cause = f"the box {name!r} at {corners} in {entry.image} {flaw}; skipped"
            tally.warn("unusable boxes", located(cause, entry.source))
    return np.array(rows, np.float32).reshape(-1, 5)
