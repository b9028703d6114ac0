"""Image files, as upright 8-bit arrays of shape (height, width, channels)."""

from io import BytesIO
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dusknet import limits
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes, write_atomically
from dusknet.formats.image_headers import plain_size

Pixels = NDArray[np.uint8]


def read_image(path: StrPath) -> Pixels:
    """The image in RGB. Safe and quick to call from many threads."""
    data = read_bytes(path)
    # OpenCV decodes wholly outside the GIL, but passes a file that is cut short in silence.
    if size := plain_size(data, data):
        _check_size(size, path)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is not None:
            return cast(Pixels, pixels)
    try:
        _check_size((image := Image.open(BytesIO(data))).size, path)
        return from_pillow(image)
    except UnidentifiedImageError:
        raise DusknetError("is not an image in any known format", path) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DusknetError(f"cannot be decoded: {error}", path) from error


def stored_size(path: Path) -> tuple[tuple[int, int], int]:
    """The width and height before the image is turned upright, and its EXIF orientation."""
    try:
        with Image.open(path) as image:
            return image.size, image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return (0, 0), 1


def _check_size(size: tuple[int, int], path: StrPath) -> None:
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        cause = f"is {size[0]} x {size[1]}, and the limit is {limits.IMAGE_PIXELS:,} pixels"
        raise DusknetError(cause, path)


def from_pillow(image: Image.Image) -> Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """RGB pixels for a network that takes three channels or one."""
    if channels == 3:
        return pixels
    return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None])


def write_image(path: StrPath, image: Image.Image) -> None:
    kind = Image.registered_extensions().get(Path(path).suffix.lower())
    if kind not in Image.SAVE:
        raise DusknetError("the name must end in an image format, such as .jpg or .png", path)
    with write_atomically(path) as file:
        image.save(file, kind, **({"quality": 90} if kind == "JPEG" else {}))
