"""The forms in which `Model`'s methods take images and classes."""

from collections.abc import Iterable
from numbers import Integral
from os import PathLike
from typing import BinaryIO, cast

import numpy as np
from PIL import Image

from dusknet.errors import DusknetError, StrPath, suggest_spelling
from dusknet.formats.images import Pixels, decode_image, from_pillow, read_image
from dusknet.formats.video import hide_password, is_url

Encoded = bytes | bytearray | memoryview
ImageLike = StrPath | Pixels | Image.Image | Encoded | BinaryIO
Classes = str | int | Iterable[str | int]


def open_image(image: ImageLike) -> Pixels:
    """Return an image's RGB pixels. For an array, they may be a view of it."""
    if isinstance(image, str) and is_url(image):
        raise DusknetError("is a URL; download it, and pass its bytes", hide_password(image))
    if isinstance(image, str | PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if isinstance(image, Encoded):
        return decode_image(bytes(image), "the image's bytes")
    if hasattr(image, "read"):
        return _read_open_file(cast(BinaryIO, image))
    pixels = np.asarray(image)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        given = f"{pixels.dtype} of shape {pixels.shape}"
        raise DusknetError(f"an image array is uint8 of shape (height, width, 3), not {given}")
    colours = np.atleast_3d(pixels)
    if colours.shape[2] == 4:
        return from_pillow(Image.fromarray(pixels))
    return colours if colours.shape[2] == 3 else colours.repeat(3, 2)


def copy_if_borrowed(image: ImageLike, pixels: Pixels) -> Pixels:
    """Return an image's pixels in an array that the caller cannot overwrite later."""
    is_decoded = isinstance(image, str | PathLike | Image.Image | Encoded) or hasattr(image, "read")
    return pixels if is_decoded else pixels.copy()


def find_class_ids(classes: Classes, names: list[str]) -> frozenset[int]:
    """Return the ids of classes that are given by name or by number. A name may be in any case."""
    wanted = [classes] if isinstance(classes, str | int | Integral) else classes
    return frozenset(class_id for each in wanted for class_id in _find_class(each, names))


def _find_class(wanted: str | int | Integral, names: list[str]) -> list[int]:
    text = str(wanted).strip()
    if isinstance(wanted, str):
        for spell in str, str.casefold:
            if ids := [i for i, name in enumerate(names) if spell(name) == spell(text)]:
                return ids
    if text.isdecimal() and int(text) < len(names):
        return [int(text)]
    if names == [*map(str, range(len(names)))] or text.isdecimal():
        hint = f"; its classes are numbered from 0 to {len(names) - 1}"
    else:
        listed = ", ".join(names[:20]) + (" and more" if names[20:] else "")
        hint = suggest_spelling(text, names) or f"; it has {listed}"
    raise DusknetError(f"the model has no class {text!r}{hint}")


def _read_open_file(file: BinaryIO) -> Pixels:
    name = given if isinstance(given := getattr(file, "name", None), str) else "the open file"
    if not isinstance(file.read(0), bytes):
        raise DusknetError("is open as text; open it with the mode 'rb'", name)
    if not (data := file.read()):
        raise DusknetError("is empty, or has been read to its end already", name)
    return decode_image(data, name)
