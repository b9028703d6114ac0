"""Holding out validation images from a data set that its owner has not split."""

from dataclasses import replace
from zlib import crc32

from dusknet.errors import DusknetError, StrPath
from dusknet.project.dataset import Dataset

_VALID_FRACTION = 0.2


def hold_out(dataset: Dataset, source: StrPath) -> Dataset:
    """Move a fifth of the images to `valid`, unless it has some already. Errors name `source`."""
    if dataset.valid:
        return dataset
    usable = [each for each in dataset.train if dataset.classes or len(dataset.labels[each])]
    if len(usable) < 2:
        raise DusknetError("needs two labelled images, for training and for validation", source)
    usable.sort(key=lambda image: crc32(image.name.encode(errors="replace")))
    valid = set(usable[: max(1, round(_VALID_FRACTION * len(usable)))])
    train = [image for image in dataset.train if image not in valid]
    return replace(dataset, train=train, valid=sorted(valid))
