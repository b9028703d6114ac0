"""Augmentation in one kernel, which crops, resizes, rotates, recolours and pastes 8-bit images.

Its reference is `ops.augment.render_reference`. A row is drawn in several short loops, so that LLVM
vectorises all of them except the one that fetches the source's pixels.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from dusknet.formats.images import Pixels
from dusknet.kernels.cpu.jobs import compile_once, helper, inlined, kernel
from dusknet.kernels.cpu.vectors import pointer

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Words = NDArray[np.uint64]
_IMAGE = numba.uint8[:, :, ::1]
_ZERO, _ONE, _TWO, _FOUR, _SIX, _WHITE, _TINY = map(np.float32, (0, 1, 2, 4, 6, 255, 1e-7))


def render(sources: Sequence[Pixels], patches: NDArray[Any], out: Pixels) -> None:
    """Draw each source on the image `out`, as its `ops.augment.PATCH` record describes."""
    draw = _compile(patches.dtype)
    for source, patch in zip(sources, patches, strict=True):
        draw(source, patch, out)


@cache
def _compile(patch: np.dtype[Any]) -> Any:
    compile_once(_draw, (_IMAGE, numba.from_dtype(patch), _IMAGE))
    return _draw


@partial(kernel, nogil=True)
def _draw(source: Pixels, patch: Any, out: Pixels) -> None:
    left, top, right, bottom = patch.window
    width, channels = int(right) - int(left), out.shape[2]
    if width <= 0:
        return
    corners, weights = np.empty((2, width), np.int32), np.empty((4, width), np.float32)
    pairs, levels = np.empty((2, width), np.uint64), np.empty((3, width), np.float32)
    for y in range(int(top), int(bottom)):
        for axis in range(2):
            start = patch.origin[axis] + np.float32(y) * (patch.step[1] if axis else patch.shear[0])
            step = patch.shear[1] if axis else patch.step[0]
            near, far = weights[2 * axis], weights[2 * axis + 1]
            _find_taps(start, step, left, source.shape[1 - axis], corners[axis], near, far)
        _fetch(source, corners, pairs)
        for channel in range(channels):
            _interpolate(pairs, weights, channel, channels, patch.fill[channel], levels[channel])
        line = out[y].reshape(-1)[int(left) * channels :]
        if channels == 3:
            _recolour(levels[0], levels[1], levels[2], patch)
            _paste_colour(levels, patch.opacity, line)
        else:
            _paste_grey(levels[0], patch.exposure, patch.opacity, line)


@helper
def _find_taps(
    start: float, step: float, left: float, size: int, before: Ints, near: Floats, far: Floats
) -> None:
    """Along one axis, find the two source pixels around each position, and their weights.

    Both pixels stay inside the source. Beyond its edge their weights fall to 0.
    """
    last_before = np.float32(max(size - 2, 0))
    for x in range(len(before)):
        position = start + step * (left + np.float32(x))
        index = min(max(np.floor(position), _ZERO), last_before)
        before[x] = np.int32(index)
        near[x] = max(_ONE - abs(position - index), _ZERO)
        far[x] = max(_ONE - abs(position - index - _ONE), _ZERO) if size > 1 else _ZERO


@helper
def _fetch(source: Pixels, corners: Ints, pairs: Words) -> None:
    """Copy the 2 x 2 pixels at each corner into two words, the upper pair and the lower pair."""
    height, width, channels = source.shape
    data, down = source.reshape(-1), channels * width * (height > 1)
    columns, rows, upper, lower = corners[0], corners[1], pairs[0], pairs[1]
    # A row of the output is a straight line in the source, so its ends bound the offsets.
    furthest = (max(rows[0], rows[-1]) * width + max(columns[0], columns[-1])) * channels + down
    if furthest + 8 <= len(data):
        for x in range(len(rows)):
            address = np.intp(data.ctypes.data) + (rows[x] * width + columns[x]) * channels
            upper[x] = pointer(address, np.uint64)[0]
            lower[x] = pointer(address + down, np.uint64)[0]
    else:
        for x in range(len(rows)):
            offset = (rows[x] * width + columns[x]) * channels
            upper[x], lower[x] = _read_last_word(data, offset), _read_last_word(data, offset + down)


@inlined
def _read_last_word(data: Pixels, offset: int) -> int:
    word = 0
    for i in range(min(8, len(data) - offset)):
        word |= data[offset + i] << 8 * i
    return word


@helper
def _interpolate(
    pairs: Words, weights: Floats, channel: int, channels: int, fill: float, out: Floats
) -> None:
    for x in range(len(out)):
        level = fill
        for row in range(2):
            for column in range(2):
                byte = np.uint8(pairs[row, x] >> np.uint64(8 * (column * channels + channel)))
                level += weights[column, x] * weights[2 + row, x] * (np.float32(byte) - fill)
        out[x] = level


@helper
def _recolour(red: Floats, green: Floats, blue: Floats, patch: Any) -> None:
    turn, saturation, exposure = _SIX * patch.hue, patch.saturation, patch.exposure
    if turn == 0 and saturation == exposure == 1:
        return
    for x in range(len(red)):
        r, g, b = red[x], green[x], blue[x]
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        difference = g - b if value == r else b - r if value == g else r - g
        primary = _ZERO if value == r else _TWO if value == g else _FOUR
        sector = primary + difference / max(chroma, _TINY) + turn
        purity = min(saturation * chroma / max(value, _TINY), _ONE)
        value = min(value * exposure, _WHITE)
        red[x] = value * (_ONE - purity * _weigh_hue(sector + np.float32(5)))
        green[x] = value * (_ONE - purity * _weigh_hue(sector + np.float32(3)))
        blue[x] = value * (_ONE - purity * _weigh_hue(sector + _ONE))


@inlined
def _weigh_hue(sector: Any) -> Any:
    """Return the fraction of chroma that HSV-to-RGB subtracts, for a hue in sixths of a turn."""
    sector -= _SIX * np.floor(sector * np.float32(1 / 6))
    return min(max(min(sector, _FOUR - sector), _ZERO), _ONE)


@helper
def _paste_colour(levels: Floats, opacity: float, line: Pixels) -> None:
    for x in range(levels.shape[1]):
        for channel in range(3):
            at = np.uintp(3 * x + channel)
            line[at] = _blend(line[at], levels[channel, x], opacity)


@helper
def _paste_grey(levels: Floats, exposure: float, opacity: float, line: Pixels) -> None:
    for x in range(len(levels)):
        line[x] = _blend(line[x], min(levels[x] * exposure, _WHITE), opacity)


@inlined
def _blend(old: Any, new: Any, opacity: Any) -> Any:
    return np.int32(np.rint(np.float32(old) + opacity * (new - np.float32(old))))
