"""Opening image files and decoding their samples.

Pillow reads the header of every file, and decodes most formats. imagecodecs decodes JPEG, PNG and
deep TIFF, for two reasons. Pillow holds the GIL for a quarter of its time, so that more than four
threads gain nothing. And it refuses colour of over 8 bits, or keeps only the high byte.
"""

import struct
from contextlib import suppress
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from dusknet.formats.colour import Samples, get_samples

_JPEG_END = b"\xff\xd9"
_BIG_TIFF = 43
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # Values of a TIFF's PhotometricInterpretation.
_SEPARATE_PLANES = 2
_MAX_BANDS = 16


class DeepTiffFile(ImageFile.ImageFile):
    """The header of a grey or RGB TIFF whose samples have 16, 32 or 64 bits."""

    format = "TIFF"

    def _open(self) -> None:
        assert self.fp
        start = self.fp.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(
            start if _BIG_TIFF in start[2:4] else start[:8]
        )
        self.fp.seek(tags.next)
        tags.load(self.fp)
        self.tags, self.is_animated = tags, bool(tags.next)
        self.bands = tags.get(Tag.SamplesPerPixel, 1)
        if not (
            tags[Tag.BitsPerSample][0] in (16, 32, 64)
            and tags[Tag.PhotometricInterpretation] in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
            and self.bands <= _MAX_BANDS
        ):
            raise SyntaxError("not a deep TIFF")
        self._mode, self._size = "F", (tags[Tag.ImageWidth], tags[Tag.ImageLength])
        (exif := Image.Exif())[Tag.Orientation] = tags.get(Tag.Orientation, 1)
        self.info = {"exif": exif.tobytes(), "icc_profile": tags.get(Tag.InterColorProfile)}

    def decode(self, data: bytes) -> Samples:
        """Return the first three bands, or else the first one, and any alpha band."""
        samples = imagecodecs.tiff_decode(data)
        if self.tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES:
            samples = np.moveaxis(samples.reshape(-1, self.height, self.width), 0, 2)
        samples = samples.reshape(self.height, self.width, self.bands)
        # OpenCV writes RGBA without the tag that says what the fourth band is.
        has_alpha = bool(self.tags.get(Tag.ExtraSamples, [self.bands == 4])[-1])
        colours = samples[..., : 3 if self.bands - has_alpha >= 3 else 1]
        if self.tags[Tag.PhotometricInterpretation] == _WHITE_IS_ZERO:
            colours = -colours if colours.dtype.kind == "f" else ~colours
        return np.dstack([colours, samples[..., -1]]) if has_alpha else colours


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Read an image's header, in whatever format it is."""
    # JPEG and PNG bypass `Image.open`, which warns of an attack at 90 megapixels. Phones have more.
    for opener in JpegImageFile, PngImageFile, DeepTiffFile, Image.open, _open_heif:
        file.seek(0)
        with suppress(SyntaxError, struct.error, UnidentifiedImageError):
            return opener(file)
    raise UnidentifiedImageError


def decode_samples(image: ImageFile.ImageFile, data: bytes) -> Samples:
    """Decode an image that `open_image` has just opened from `data`."""
    assert image.fp
    if isinstance(image, JpegImageFile) and image.mode != "CMYK":
        # libjpeg would fill in a truncated file with grey, where Pillow raises an error.
        if data.rfind(_JPEG_END, image.fp.tell()) > 0:
            return imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
    elif isinstance(image, DeepTiffFile):
        return image.decode(data)
    elif isinstance(image, PngImageFile) and _suits_libpng(image):
        if b"eXIf" in data:
            image.load()  # Only then does Pillow find an orientation that follows the samples.
        return np.atleast_3d(imagecodecs.png_decode(data))
    image.load()
    return get_samples(image)


def _suits_libpng(image: PngImageFile) -> bool:
    """libpng logs needless warnings about interlacing and about many ICC profiles."""
    is_deep = any("16" in str(tile.args) for tile in image.tile)
    return is_deep or not image.info.keys() & {"interlace", "icc_profile"}


def _open_heif(file: IO[bytes]) -> ImageFile.ImageFile:
    # Registering the plugin instead would change `Image.open` for the whole program.
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)
