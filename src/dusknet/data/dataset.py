"""A list of images with their boxes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dusknet.errors import DusknetError, add_location
from dusknet.formats.labels import Truth, find_label_path, read_labels
from dusknet.formats.lists import read_image_list
from dusknet.notices import WarningCounter, log

NO_BOXES: Truth = np.empty((0, 5), np.float32)


@dataclass(frozen=True)
class LabelledImages:
    images: list[Path]
    labels: list[Truth]

    def __len__(self) -> int:
        return len(self.images)


def read_labelled_images(
    listing: Path, classes: int | None, past_errors: bool = False
) -> LabelledImages:
    """Read every label file now, so that all their problems show before any work starts."""
    images, labels = read_image_list(listing), []
    with WarningCounter() as tally:
        for image in images:
            try:
                labels.append(read_image_labels(image, classes, tally))
            except DusknetError as error:
                if not past_errors:
                    raise
                log.error(str(error))
                labels.append(NO_BOXES)
    if not any(map(len, labels)):
        cause = (
            f"none of its images has a label file with a box, such as {find_label_path(images[0])}"
        )
        raise DusknetError(cause, listing)
    return LabelledImages(images, labels)


def read_image_labels(image: Path, classes: int | None, tally: WarningCounter) -> Truth:
    path = find_label_path(image)
    if path.exists():
        return read_labels(path, classes, tally)
    cause = f"has no label file {path}, so it counts as background"
    tally.warn("images without a label file", add_location(cause, image))
    return NO_BOXES
