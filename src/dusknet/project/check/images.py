"""Whether listed images are whole, and which are in both splits."""

import filecmp
import os
from pathlib import Path
from zlib import crc32

from dusknet import limits
from dusknet.errors import DusknetError, add_location
from dusknet.formats.images import parse_image_size, read_image
from dusknet.log import WarningCounter

Fingerprints = dict[tuple[int, int], Path]

_START, _END = 1 << 16, 16


def examine_images(images: list[Path], decode: bool, tally: WarningCounter) -> Fingerprints:
    """Unless asked, a file is decoded only if its two ends leave a doubt."""
    prints: Fingerprints = {}
    for image in images:
        try:
            start, end, length = _ends(image)
            size = None if decode else parse_image_size(start, end)
            if size is None or size[0] * size[1] > limits.IMAGE_PIXELS:
                read_image(image)
        except DusknetError as error:
            tally.warn("unreadable images", str(error))
        else:
            prints.setdefault((length, crc32(start)), image)
    return prints


def warn_of_overlap(train: Fingerprints, valid: Fingerprints, tally: WarningCounter) -> None:
    for key, image in valid.items():
        if (twin := train.get(key)) and filecmp.cmp(image, twin, shallow=False):
            cause = "is trained on too" + f", as {twin}" * (twin != image)
            tally.warn(
                "images in both splits", add_location(f"{cause}, which flatters the score", image)
            )


def _ends(path: Path) -> tuple[bytes, bytes, int]:
    try:
        with path.open("rb", buffering=0) as file:
            start, length = file.read(_START), file.seek(0, os.SEEK_END)
            file.seek(max(0, length - _END))
            return start, file.read(_END), length
    except OSError:
        return b"", b"", 0  # for `read_image` to put into words
