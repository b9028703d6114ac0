"""Augmentation in one kernel: it crops, resizes, rotates, recolours and pastes 8-bit images."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.rows import empty_channels_last

_ROWS, _COLUMNS = 16, 32


@triton.jit
def _find_taps(position: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return i = floor(position), and the weights of pixels i and i + 1 (0 outside the image)."""
    floor = tl.floor(position)
    before, fraction = floor.to(tl.int32), position - floor
    near = tl.where((before >= 0) & (before < size), 1 - fraction, 0.0)
    far = tl.where((before >= -1) & (before < size - 1), fraction, 0.0)
    return before, near, far


@triton.jit
def _sample(
    corner: tl.tensor, right: int, down: tl.tensor, weights: tl.tuple, fill: tl.tensor
) -> tl.tensor:
    """Sample one channel bilinearly, scaled to [0, 1]. Taps outside the image read `fill`."""
    level = fill
    for tap in tl.static_range(4):
        at = corner + tap % 2 * right + tap // 2 * down
        level += weights[tap] * (tl.load(at, weights[tap] > 0, other=0).to(tl.float32) - fill)
    return level * (1 / 255)


@triton.jit
def _hue_weight(sector: tl.tensor) -> tl.tensor:
    """Return the fraction of chroma that HSV-to-RGB subtracts, for a hue in sixths of a turn."""
    sector -= 6 * tl.floor(sector * (1 / 6))
    return tl.minimum(tl.maximum(tl.minimum(sector, 4 - sector), 0.0), 1.0)


@triton.jit
def _recolour(
    r: tl.tensor, g: tl.tensor, b: tl.tensor, hue: float, saturation: float, exposure: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    value = tl.maximum(r, tl.maximum(g, b))
    chroma = value - tl.minimum(r, tl.minimum(g, b))
    difference = tl.where(value == r, g - b, tl.where(value == g, b - r, r - g))
    primary = tl.where(value == r, 0.0, tl.where(value == g, 2.0, 4.0))
    sector = primary + difference / tl.maximum(chroma, 1e-7) + 6 * hue
    purity = tl.minimum(saturation * chroma / tl.maximum(value, 1e-7), 1.0)
    value = tl.minimum(value * exposure, 1.0)
    return (
        value * (1 - purity * _hue_weight(sector + 5)),
        value * (1 - purity * _hue_weight(sector + 3)),
        value * (1 - purity * _hue_weight(sector + 1)),
    )


@triton.jit(do_not_specialize=["height", "width"])
def _render(
    pixels: tl.tensor,
    sources: tl.tensor,
    patches: tl.tensor,
    first_patch: tl.tensor,
    out: tl.tensor,
    background: float,
    height: int,
    width: int,
    FIELDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PIXELS: tl.constexpr = ROWS * COLUMNS
    first_x, first_y, image = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    column = first_x + tl.arange(0, PIXELS) % COLUMNS
    row = first_y + tl.arange(0, PIXELS) // COLUMNS
    x, y = column.to(tl.float32), row.to(tl.float32)
    red = tl.zeros((PIXELS,), tl.float32) + background
    green = tl.zeros((PIXELS,), tl.float32) + background
    blue = tl.zeros((PIXELS,), tl.float32) + background

    index, end = tl.load(first_patch + image), tl.load(first_patch + image + 1)
    while index < end:
        # A patch is a record of how to draw one source image. `ops.augment.PATCH` has its fields.
        patch, source = patches + index * FIELDS, sources + index * 3
        west, north = tl.load(patch + 4), tl.load(patch + 5)
        east, south = tl.load(patch + 6), tl.load(patch + 7)
        meets_columns = (west < first_x + COLUMNS) & (east > first_x)
        # Most of a mosaic's patches lie wholly outside this tile.
        if meets_columns & (north < first_y + ROWS) & (south > first_y):
            rows, columns = tl.load(source + 1).to(tl.int32), tl.load(source + 2).to(tl.int32)
            shown = (x >= west) & (y >= north) & (x < east) & (y < south)
            across = x * tl.load(patch) + y * tl.load(patch + 15) + tl.load(patch + 2)
            along = y * tl.load(patch + 1) + x * tl.load(patch + 16) + tl.load(patch + 3)
            j, left, right = _find_taps(across, columns)
            i, top, bottom = _find_taps(along, rows)
            top, bottom = tl.where(shown, top, 0.0), tl.where(shown, bottom, 0.0)
            weights = (top * left, top * right, bottom * left, bottom * right)
            corner = pixels + tl.load(source) + (i * columns + j) * CHANNELS
            down = columns * CHANNELS

            opacity, exposure = tl.where(shown, tl.load(patch + 14), 0.0), tl.load(patch + 13)
            r = _sample(corner, CHANNELS, down, weights, tl.load(patch + 8))
            if CHANNELS == 3:
                g = _sample(corner + 1, CHANNELS, down, weights, tl.load(patch + 9))
                b = _sample(corner + 2, CHANNELS, down, weights, tl.load(patch + 10))
                r, g, b = _recolour(r, g, b, tl.load(patch + 11), tl.load(patch + 12), exposure)
                green += opacity * (g - green)
                blue += opacity * (b - blue)
            else:
                r = tl.minimum(r * exposure, 1.0)
            red += opacity * (r - red)
        index += 1

    at = out + ((image.to(tl.int64) * height + row) * width + column) * CHANNELS
    inside = (row < height) & (column < width)
    tl.store(at, red, inside)
    if CHANNELS == 3:
        tl.store(at + 1, green, inside)
        tl.store(at + 2, blue, inside)


def render(
    pixels: Tensor,
    sources: Tensor,
    patches: Tensor,
    first_patch: Tensor,
    background: float,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
) -> Tensor:
    """Render a batch. Each row of `sources` is an image's (offset in `pixels`, height, width)."""
    count, channels, height, width = shape
    out = empty_channels_last(shape, dtype, pixels.device)
    launch(
        _render, (triton.cdiv(width, _COLUMNS), triton.cdiv(height, _ROWS), count),
        pixels, sources, patches, first_patch, out, background, height, width,
        patches.shape[1], channels, _ROWS, _COLUMNS,
    )  # fmt: skip
    return out
