"""Reading and writing images, as upright 8-bit arrays of shape (height, width, channels).

Only the EXIF orientation tag rotates an image, as in browsers and OpenCV. Pillow would also obey
XMP metadata, so this module does the rotation itself and leaves it to neither library.
"""

import struct
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from dusknet import limits
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.reading import read_bytes
from dusknet.formats.writing import write_atomically

Pixels = NDArray[np.uint8]
SIGNATURE = b"dusknet"
"""The JPEG comment that marks a picture as one that dusknet drew."""

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"
_EXIF_MARKER, _SCAN_MARKER, _EXIF_START = 0xE1, 0xDA, b"Exif\0\0"
_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_DECODING_ERRORS = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError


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
    data = read_bytes(path)
    # Prefer OpenCV, which releases the GIL. It accepts truncated files, so give it only whole ones.
    if size := parse_image_size(data, data):
        _check_size(size, path)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if pixels is not None:
            return _turn_upright(cast(Pixels, pixels), _parse_orientation(_find_jpeg_exif(data)))
    try:
        image = Image.open(BytesIO(data))
    except UnidentifiedImageError:
        raise DusknetError("is not an image in any known format", path) from None
    except _DECODING_ERRORS as error:
        raise DusknetError(f"cannot be decoded: {error}", path) from error
    _check_size(image.size, path)
    return from_pillow(image, path)


def from_pillow(image: Image.Image, path: StrPath | None = None) -> Pixels:
    """Return the image upright and in RGB. Pillow decodes lazily, so a damaged file fails here."""
    try:
        image.load()
        orientation = _parse_orientation(image.info.get("exif"))
        if image.mode.startswith("I"):  # `convert` would clip 16-bit grey instead of scaling it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
    except _DECODING_ERRORS as error:
        name = path or getattr(image, "filename", None) or "the PIL image"
        raise DusknetError(f"cannot be decoded: {error}", name) from error
    return _turn_upright(pixels, orientation)


def write_image(path: StrPath, image: Image.Image) -> None:
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format not in Image.SAVE:
        raise DusknetError("the name must end in an image format, such as .jpg or .png", path)
    with write_atomically(path) as file:
        image.save(file, image_format, **({"quality": 90} if image_format == "JPEG" else {}))


def convert_channels(pixels: Pixels, channels: int) -> Pixels:
    if channels == 3:
        return pixels
    return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None])


def inspect_image(path: Path) -> StoredImage:
    """Read an image's size and orientation. The size is zero if the file cannot be read."""
    try:
        with Image.open(path) as image:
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
    except (*_DECODING_ERRORS, struct.error):
        return StoredImage((0, 0), Orientation(), Orientation())


def has_signature(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == SIGNATURE
    except _DECODING_ERRORS:
        return False


def parse_image_size(start: bytes, end: bytes) -> tuple[int, int] | None:
    """Return the width and height before any rotation, given a file's first and last bytes.

    Return None unless the file is a complete JPEG, or a complete PNG with no ICC profile or EXIF.
    """
    try:
        if start.startswith(_JPEG_START) and end.endswith(_JPEG_END):
            for marker, offset, _ in _walk_jpeg_header(start):
                if marker in _FRAME_MARKERS:
                    return struct.unpack_from(">HH", start, offset + 1)[::-1]
        if start.startswith(_PNG_START) and end.endswith(_PNG_END):
            is_simple = b"iCCP" not in start[:4096] and b"eXIf" not in start
            return struct.unpack_from(">II", start, 16) if is_simple else None
    except struct.error:
        pass
    return None


def _find_jpeg_exif(data: bytes) -> bytes:
    """Return a JPEG's EXIF block, or b"" if it has none or the data is not a JPEG."""
    for marker, start, end in _walk_jpeg_header(data):
        if marker == _EXIF_MARKER and data.startswith(_EXIF_START, start):
            return data[start:end]
    return b""


def _walk_jpeg_header(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, payload start and payload end of each JPEG segment before the pixels."""
    offset = len(_JPEG_START)
    while data.startswith(_JPEG_START) and offset + 4 <= len(data):
        escape, marker, length = struct.unpack_from(">BBH", data, offset)
        if escape != 0xFF or marker in (0xFF, _SCAN_MARKER):
            return
        yield marker, offset + 4, offset + 2 + length
        offset += 2 + length


def _parse_orientation(block: bytes | None) -> Orientation:
    """Read the orientation in an EXIF block. A missing or damaged block means upright."""
    if not block:
        return Orientation()
    try:
        (exif := Image.Exif()).load(block)
        return _get_orientation(exif)
    except (*_DECODING_ERRORS, struct.error):
        return Orientation()


def _get_orientation(exif: Image.Exif) -> Orientation:
    return _ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation), Orientation())


def _turn_upright(pixels: Pixels, orientation: Orientation) -> Pixels:
    if orientation.transpose:
        pixels = cast(Pixels, cv2.transpose(pixels))
    if orientation.mirror_x:
        pixels = cast(Pixels, cv2.flip(pixels, 1))
    if orientation.mirror_y:
        pixels = cast(Pixels, cv2.flip(pixels, 0))
    return pixels


def _check_size(size: tuple[int, int], path: StrPath) -> None:
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        cause = f"is {size[0]} x {size[1]}, and the limit is {limits.IMAGE_PIXELS:,} pixels"
        raise DusknetError(cause, path)
