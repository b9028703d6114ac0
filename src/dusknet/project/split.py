"""Holding out validation images from a data set that its owner has not split.

An image's side follows from a hash of its bytes. So it stays when images are added or renamed, it
is the same on every machine, and copies of an image share it.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import TYPE_CHECKING

from dusknet.errors import DusknetError, StrPath, add_location, describe_os_error
from dusknet.log import log

if TYPE_CHECKING:
    from dusknet.project.dataset import Dataset

_VALID_FRACTION = 0.2
_HASHED_BYTES, _FINGERPRINT_BYTES = 1 << 16, 8
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}")  # Roboflow names augmented copies so.


@dataclass
class _Group:
    """Images that stay on one side."""

    rank: float
    """A number from 0 to 1. Groups with a low one are held out."""
    images: list[Path]
    classes: set[int]
    is_valid: bool
    is_fixed: bool
    """Whether an earlier run chose the side."""


def hold_out(dataset: "Dataset", source: StrPath, seed: int = 0) -> "Dataset":
    """Move about a fifth of the images to `valid`, unless it has some. Errors name `source`."""
    if dataset.is_split:
        return dataset
    dataset = split_images(dataset, {}, seed)
    if not dataset.is_split:
        raise DusknetError("needs two labelled images, for training and for validation", source)
    return dataset


def split_images(dataset: "Dataset", earlier: Mapping[Path, str], seed: int = 0) -> "Dataset":
    """Split the images. One in `earlier` stays in "train" or "val", and its copies join it."""
    keys = identify_photos(everything := sorted(dataset.train + dataset.valid))
    labelled = [image for image in everything if dataset.get_classes(image)]
    if len({keys[image] for image in labelled}) == 1 < len(labelled):
        cause = "all labelled images are copies of this one, so the validation score means little"
        log.warning(add_location(cause, labelled[0]))
        keys = {image: number.to_bytes(8) for number, image in enumerate(everything)}
    copies = defaultdict(list)
    for image, key in keys.items():
        copies[key].append(image)
    groups = []
    for key, images in copies.items():
        rank = int.from_bytes(blake2b(b"%d %b" % (seed, key), digest_size=6).digest()) / 2**48
        sides = {earlier[image] for image in images if image in earlier}
        is_valid = sides == {"val"} if sides else rank < _VALID_FRACTION
        classes = set().union(*map(dataset.get_classes, images))
        groups.append(_Group(rank, images, classes, is_valid, bool(sides)))
    _balance(sorted(groups, key=lambda group: group.rank))
    held_out = {image for group in groups if group.is_valid for image in group.images}
    valid = [n for n in everything if (earlier[n] == "val" if n in earlier else n in held_out)]
    return replace(dataset, train=sorted({*everything} - {*valid}), valid=valid)


def _balance(groups: list[_Group]) -> None:
    """Move groups so that each class is trained on and, if it has a group to spare, scored."""
    counts = {
        side: Counter(n for group in groups if group.is_valid == side for n in group.classes)
        for side in (False, True)
    }
    trained, scored = counts[False], counts[True]

    def move(group: _Group) -> None:
        counts[group.is_valid].subtract(group.classes)
        group.is_valid = not group.is_valid
        counts[group.is_valid].update(group.classes)

    free = [group for group in groups if not group.is_fixed]
    # By chance, a small set may have far more than its share held out.
    excess = sum(group.is_valid for group in groups) - math.ceil(len(groups) / 3)
    for group in reversed(free):
        if group.is_valid and (excess > 0 or any(not trained[n] for n in group.classes)):
            move(group)
            excess -= 1
    for group in free:
        is_spare = not group.is_valid and all(trained[n] > 1 for n in group.classes)
        if is_spare and any(not scored[n] for n in group.classes):
            move(group)
    if not scored.total() and len(labelled := [group for group in free if group.classes]) > 1:
        move(labelled[0])


def warn_of_copies(dataset: "Dataset") -> None:
    """Warn if the user's own split has copies of a photo on both sides."""
    keys = identify_photos(list(dict.fromkeys(dataset.train + dataset.valid)))
    trained = {keys[image] for image in dataset.train}
    if copies := [image for image in dataset.valid if keys[image] in trained]:
        cause = (
            f"the score will be too high, because {len(copies)} of the {len(dataset.valid)} "
            "validation images, such as this one, are among the training images too"
        )
        log.warning(add_location(cause, copies[0]))


def take_fingerprints(images: list[Path]) -> list[str]:
    """Return a short hash of each image, by which a model file can recognise it anywhere."""
    return [_hash_file(image, _HASHED_BYTES)[:_FINGERPRINT_BYTES].hex() for image in images]


def identify_photos(images: list[Path]) -> dict[Path, bytes]:
    """Return a key for each image, which copies of one photo share."""
    by_start = defaultdict(list)
    for image in images:
        by_start[_hash_file(image, _HASHED_BYTES)].append(image)
    keys: dict[Path, bytes] = {}
    for key, alike in by_start.items():
        # Only files that start alike are read to their end, which spares a large set's disk.
        whole = {image: _hash_file(image) for image in alike} if len(alike) > 1 else {}
        are_copies = len(set(whole.values())) <= 1
        names = [match[1] for image in alike if (match := _ROBOFLOW_COPY.fullmatch(image.stem))]
        if names:
            key, are_copies = min(names).encode(errors="replace"), True
        keys |= dict.fromkeys(alike, key) if are_copies else whole
    return keys


def _hash_file(path: Path, limit: int | None = None) -> bytes:
    """Hash a file, or else its size and its first `limit` bytes."""
    try:
        with path.open("rb") as file:
            if limit is None:
                return file_digest(file, blake2b).digest()
            return blake2b(file.read(limit) + b"%d" % file.seek(0, 2)).digest()
    except OSError as error:
        raise DusknetError(f"cannot be read: {describe_os_error(error)}", path) from error
