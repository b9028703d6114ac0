"""Resizing an 8-bit image into the network's input. Its reference is `data.resize.Resize.apply`."""

from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dusknet.formats.images import Pixels
from dusknet.kernels.cpu.jobs import compile_once, helper, kernel

Floats = NDArray[np.float32]
_SIGNATURE = (
    numba.types.Array(numba.uint8, 3, "A", readonly=True),
    numba.float32[:, :, :],
    *(numba.intp, numba.intp, numba.float32),
)
_ONE, _WHITE = np.float32(1), np.float32(255)


def resize(image: Pixels, out: Tensor, size: tuple[int, int], background: float) -> None:
    """Resize an (H, W, C) image to `size` (w, h), and centre it in `out`, which is (C, H, W).

    PyTorch would first convert every pixel to floats, which for a large photo takes longer than a
    small network does. This reads only the pixels that it interpolates between.
    """
    _compile()(image, out.numpy(), *size, background)


@cache
def _compile() -> Any:
    compile_once(_resize, _SIGNATURE)
    _resize.disable_compile()  # Arrays of any layout now use this one version.
    return _resize


@partial(kernel, nogil=True)
def _resize(image: Pixels, out: Floats, width: int, height: int, background: float) -> None:
    top, left = (out.shape[1] - height) // 2, (out.shape[2] - width) // 2
    if (height, width) != out.shape[1:]:
        out.fill(background)
    rows, downs = _find_neighbours(image.shape[0], height)
    columns, acrosses = _find_neighbours(image.shape[1], width)
    for y in range(height):
        upper, lower, down = image[rows[y, 0]], image[rows[y, 1]], downs[y]
        for channel in range(len(out)):
            line = out[channel, top + y, left:]
            for x in range(width):
                a, b, across = columns[x, 0], columns[x, 1], acrosses[x]
                above = (_ONE - across) * upper[a, channel] + across * upper[b, channel]
                below = (_ONE - across) * lower[a, channel] + across * lower[b, channel]
                line[x] = ((_ONE - down) * above + down * below) / _WHITE


@helper
def _find_neighbours(size: int, resized: int) -> tuple[NDArray[np.uintp], Floats]:
    """Return the two source pixels of each resized one, and the weight of the second."""
    neighbours, weights = np.empty((resized, 2), np.uintp), np.empty(resized, np.float32)
    scale = np.float32(size - 1) / np.float32(max(resized - 1, 1))
    for i in range(resized):
        exact = scale * np.float32(i)
        before = min(int(exact), size - 1)
        neighbours[i, 0], neighbours[i, 1] = before, min(before + 1, size - 1)
        weights[i] = exact - np.float32(before)
    return neighbours, weights
