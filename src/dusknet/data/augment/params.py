"""The random parameters of a training batch, which are sampled before any pixel is drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dusknet.data.cache import Source
from dusknet.data.rng import RngStream, make_rng
from dusknet.model.settings import Settings
from dusknet.ops.augment import PATCH, Patches

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
SampleSources = Callable[[Ints], Sequence[Source]]
"""Gives a random source for each patch, given the image that each is part of.

Other processes' images get blanks, so no random choice may depend on what a source holds.
"""
SMALLEST_QUADRANT = 0.2  # of a mosaic, as a fraction of each side
_ITERATIONS_A_SIZE = 10
_FINAL_ITERATIONS = 100
_DEFAULT_RANGE = 1.4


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


class InputSizes:
    def __init__(self, settings: Settings, random: float, seed: int, first_iteration: int) -> None:
        self._settings, self._seed, self._first = settings, seed, first_iteration
        self._range = _DEFAULT_RANGE if random == 1 else random
        self._nominal = settings.width, settings.height
        self.largest = self._scaled(max(self._range, 1 / self._range)) if random else self._nominal

    def __call__(self, iteration: int) -> tuple[int, int]:
        """Width and height. The largest comes first, to run out of memory at once if at all."""
        period, into_period = divmod(iteration - self._first, _ITERATIONS_A_SIZE)
        ending = iteration - into_period > self._settings.max_batches - _FINAL_ITERATIONS
        if not self._range or period == 0 or ending:
            return self.largest
        rng = make_rng(self._seed, RngStream.INPUT_SIZE, period)
        (scale,) = sample_scales(rng, self._range, 1)
        size = self._scaled(scale)
        grew = any(side > nominal for side, nominal in zip(size, self._nominal, strict=True))
        return self._nominal if scale < 1 and grew else size

    def _scaled(self, scale: float) -> tuple[int, int]:
        step = self._settings.resize_step
        width, height = (math.floor(scale * side / step + 1.5) * step for side in self._nominal)
        return width, height
