"""Image files, as upright 8-bit arrays of shape (height, width, channels)."""

from io import BytesIO
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes, write_atomically

Pixels = NDArray[np.uint8]

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"


def read_image(path: StrPath) -> Pixels:
    """The image in RGB. Safe and quick to call from many threads."""
    data = read_bytes(path)
    if _suits_opencv(data):
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is not None:
            return cast(Pixels, pixels)
    try:
        return from_pillow(Image.open(BytesIO(data)))
    except UnidentifiedImageError:
        raise DusknetError("is not an image in any known format", path) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DusknetError(f"cannot be decoded: {error}", path) from error


def _suits_opencv(data: bytes) -> bool:
    """It decodes wholly outside the GIL, but passes a file that is cut short in silence."""
    if data.startswith(_PNG_START):  # libpng prints its complaints about colour profiles
        return data.endswith(_PNG_END) and not any(c in data[:4096] for c in (b"iCCP", b"eXIf"))
    return data.startswith(_JPEG_START) and data.endswith(_JPEG_END)


def from_pillow(image: Image.Image) -> Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.array(image.convert("RGB"))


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
