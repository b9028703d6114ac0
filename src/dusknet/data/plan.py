"""A training batch before any pixel is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dusknet.data.image_store import Source
from dusknet.ops.render import PATCH, Patches
from dusknet.settings import Settings

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
SampleSources = Callable[[Ints], Sequence[Source]]
"""Gives a random source for each patch, given the image that each is part of.

Other processes' images get blanks, so no random choice may depend on what a source holds.
"""

SMALLEST_QUADRANT = 0.2  # of a mosaic, as a fraction of each side


@dataclass(frozen=True)
class AugmentParams:
    size: tuple[int, int]
    """Width and height."""
    sources: Sequence[Source]
    patches: Patches
    first_patch: Ints
    """Image i is made of the patches from `first_patch[i]` up to `first_patch[i + 1]`."""
    truth: NDArray[np.float32]
    blur_sizes: Ints
    blur_spares_boxes: NDArray[np.bool_]
    noise: NDArray[np.float32]

    def rows(self, images: slice) -> "AugmentParams":
        first_patch = self.first_patch[images.start : images.stop + 1]
        patches = slice(first_patch[0], first_patch[-1])
        by_patch = self.sources[patches], self.patches[patches], first_patch - first_patch[0]
        harms = self.blur_sizes[images], self.blur_spares_boxes[images], self.noise[images]
        return AugmentParams(self.size, *by_patch, self.truth[images], *harms)


def sample_colours(rng: Generator, settings: Settings, count: int) -> Patches:
    """With random colour changes, and all else zero."""
    patches = np.zeros(count, PATCH)
    patches["hue"] = rng.uniform(-1, 1, count) * settings.hue
    patches["saturation"] = sample_scales(rng, settings.saturation, count)
    patches["exposure"] = sample_scales(rng, settings.exposure, count)
    return patches


def sample_scales(rng: Generator, limit: float, count: int) -> Floats:
    """Factors from 1 to `limit`, half of them inverted."""
    return (1 + (limit - 1) * rng.random(count)) ** (2 * rng.integers(2, size=count) - 1)
