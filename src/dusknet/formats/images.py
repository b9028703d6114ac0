"""Reading and writing images, as upright 8-bit arrays of shape (height, width, channels).

Only the EXIF orientation tag rotates an image, as in browsers, or a HEIF or AVIF file's own
rotation. Pillow would also obey XMP metadata, so this module applies the tag itself.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from dusknet import limits
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.colour import Samples, convert_to_srgb, get_samples
from dusknet.formats.decoders import decode_samples, open_image
from dusknet.formats.reading import read_bytes
from dusknet.formats.writing import write_atomically
from dusknet.log import warn_once

Pixels = NDArray[np.uint8]
SIGNATURE = b"dusknet"
"""The JPEG comment that marks a picture as one that dusknet drew."""

# imagecodecs and libheif raise RuntimeError, and Pillow raises the others.
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError),
    *(OverflowError, struct.error, Image.DecompressionBombError),
)
_FIRST_WITH_PAGES: dict[Path, StrPath] = {}


class Orientation(NamedTuple):
    """The steps that turn stored pixels upright, in the order in which they are applied."""

    transpose: bool = False
    mirror_x: bool = False
    mirror_y: bool = False


_ORIENTATIONS: dict[object, Orientation] = {
    2: Orientation(mirror_x=True),
    3: Orientation(mirror_x=True, mirror_y=True),
    4: Orientation(mirror_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, mirror_x=True),
    7: Orientation(transpose=True, mirror_x=True, mirror_y=True),
    8: Orientation(transpose=True, mirror_y=True),
}


class StoredImage(NamedTuple):
    size: tuple[int, int]
    """The width and height before the image is turned upright."""
    orientation: Orientation
    """The transpose and flips that `read_image` applies."""
    pillow_orientation: Orientation
    """The transpose and flips that Pillow-based labelling tools apply. Pillow also obeys XMP."""


def read_image(path: StrPath) -> Pixels:
    """Decode an image file to RGB. Many threads may call this function at once."""
    return decode_image(read_bytes(path), path)


def decode_image(data: bytes, name: StrPath) -> Pixels:
    """Decode the bytes of an image file to RGB. Messages call the image `name`."""
    with _report_damage(name):
        image = open_image(BytesIO(data))
        _check_size(image.size, name)
        pixels = _render(decode_samples(image, data), image)
        if getattr(image, "is_animated", False):
            _warn_of_pages(name)
    return pixels


def from_pillow(image: Image.Image) -> Pixels:
    """Return the image upright and in RGB. Pillow decodes lazily, so a damaged file fails here."""
    with _report_damage(getattr(image, "filename", None) or "the PIL image"):
        image.load()
        return _render(get_samples(image), image)


def write_image(path: StrPath, image: Image.Image) -> None:
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format not in Image.SAVE:
        raise DusknetError("the name must end in an image format, such as .jpg or .png", path)
    with write_atomically(path) as file:
        image.save(file, image_format, **({"quality": 90} if image_format == "JPEG" else {}))


def convert_channels(pixels: Pixels, channels: int) -> Pixels:
    if channels == 3:
        return pixels
    return np.array(Image.fromarray(pixels).convert("L"))[..., None]


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height in the header, before any rotation. A bad file gives zeros."""
    try:
        with path.open("rb") as file:
            return open_image(file).size
    except _DECODING_ERRORS:
        return 0, 0


def inspect_image(path: Path) -> StoredImage:
    """Read an image's size and orientation. The size is zero if the file cannot be read."""
    try:
        with path.open("rb") as file:
            image = open_image(file)
            # Pillow decodes a whole PNG to look for EXIF after its pixels, so look there first.
            is_plain_png = image.format == "PNG" and b"eXIf" not in path.read_bytes()
            exif = Image.Image.getexif(image) if is_plain_png else image.getexif()
            by_pillow = _get_orientation(exif)
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                # Pillow rotates a TIFF while decoding it, and may report the rotated size.
                tags = image.tag_v2
                size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
                return StoredImage(size, by_pillow, by_pillow)
            return StoredImage(image.size, _parse_orientation(image.info.get("exif")), by_pillow)
    except _DECODING_ERRORS:
        return StoredImage((0, 0), Orientation(), Orientation())


def has_signature(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == SIGNATURE
    except _DECODING_ERRORS:
        return False


@contextmanager
def _report_damage(name: StrPath) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise DusknetError("is not an image in any known format", name) from None
    except _DECODING_ERRORS as error:
        raise DusknetError(f"cannot be decoded: {str(error).strip()}", name) from error


def _warn_of_pages(name: StrPath) -> None:
    """Warn once for each folder, since a data set may have thousands of such files."""
    first = _FIRST_WITH_PAGES.setdefault(Path(name).absolute().parent, name)
    warn_once(add_location("has several pages or frames; only one is read of such a file", first))


def _render(samples: Samples, image: Image.Image) -> Pixels:
    orientation = _parse_orientation(image.info.get("exif"))
    return _turn_upright(convert_to_srgb(samples, image), orientation)


def _parse_orientation(block: bytes | None) -> Orientation:
    """Read the orientation in an EXIF block. A missing or damaged block means upright."""
    if not block:
        return Orientation()
    try:
        (exif := Image.Exif()).load(block)
        return _get_orientation(exif)
    except _DECODING_ERRORS:
        return Orientation()


def _get_orientation(exif: Image.Exif) -> Orientation:
    return _ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation), Orientation())


def _turn_upright(pixels: Pixels, orientation: Orientation) -> Pixels:
    """Return a contiguous array, which is `pixels` itself if that needs no change."""
    grid = pixels.view("V3")[..., 0]  # NumPy copies whole pixels three times as fast as bytes.
    grid = grid.T if orientation.transpose else grid
    grid = grid[:: -1 if orientation.mirror_y else 1, :: -1 if orientation.mirror_x else 1]
    return np.ascontiguousarray(grid)[..., None].view(np.uint8)


def _check_size(size: tuple[int, int], path: StrPath) -> None:
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        cause = f"is {size[0]} x {size[1]}, and the limit is {limits.IMAGE_PIXELS:,} pixels"
        raise DusknetError(cause, path)
