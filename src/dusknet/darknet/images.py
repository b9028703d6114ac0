"""darknet.py's image type and functions. An image holds planar RGB floats from 0 to 1."""

import ctypes
import os

import numpy as np
import torch
from torch import Tensor

from dusknet.data.resize import Resize, to_input
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.images import read_image

_Floats = ctypes.POINTER(ctypes.c_float)


class IMAGE(ctypes.Structure):
    """Darknet's image. It is a C struct because users' scripts build it from a NumPy pointer."""

    _fields_ = (*((side, ctypes.c_int) for side in "whc"), ("data", _Floats))


def make_image(w: int, h: int, c: int) -> IMAGE:
    return IMAGE(w, h, c, (ctypes.c_float * (w * h * c))())


def copy_image_from_bytes(image: IMAGE, data: bytes | ctypes.c_char_p) -> None:
    """Fill the image from interleaved 8-bit pixels."""
    needed = image.w * image.h * image.c
    raw = ctypes.string_at(data, needed) if isinstance(data, ctypes.c_char_p) else data
    if len(pixels := np.frombuffer(raw, np.uint8)) != needed:
        shape = f"{image.w} x {image.h} x {image.c}"
        raise DusknetError(f"an image of {shape} takes {needed} bytes, not {len(pixels)}")
    view_as_tensor(image)[0] = torch.from_numpy(
        pixels.reshape(image.h, image.w, -1).transpose(2, 0, 1) / 255
    )


def load_image(path: StrPath | bytes, w: int = 0, h: int = 0) -> IMAGE:
    x = to_input(read_image(os.fsdecode(path)), 3, torch.device("cpu"))
    return _copy_to_image(Resize((w, h), (w, h)).apply(x) if w and h else x)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    return _copy_to_image(
        Resize.from_sizes((image.w, image.h), (w, h), letter_box=True).apply(view_as_tensor(image))
    )


def view_as_tensor(image: IMAGE, shape: tuple[int, ...] | None = None) -> Tensor:
    """View the image's floats as (1, c, h, w), or as `shape` if it holds a batch."""
    return torch.from_numpy(
        np.ctypeslib.as_array(image.data, shape or (1, image.c, image.h, image.w))
    )


def _copy_to_image(x: Tensor) -> IMAGE:
    image = make_image(*x.shape[:0:-1])
    view_as_tensor(image).copy_(x)
    return image
