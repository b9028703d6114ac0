"""The random parameters of a training batch, which are sampled before any pixel is rendered.

Each output image is made of patches: one normally, two for mixup or cutmix, and four for a mosaic.
A patch shows part of one source image (see ops/augment.py).
"""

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
"""Returns a random source image for each patch, given the index of each patch's output image.

Patches that another rank renders get blank placeholders. So the number of random draws must not
depend on a source image's contents, or the ranks' generators would fall out of step.
"""
MIN_QUADRANT = 0.2  # A mosaic's quadrant takes at least this fraction of each side.
_ITERATIONS_PER_SIZE = 10
_FINAL_ITERATIONS = 100
_DEFAULT_RANGE = 1.4


@dataclass(frozen=True)
class AugmentParams:
    size: tuple[int, int]
    """The output's width and height."""
    sources: Sequence[Source]
    patches: Patches
    first_patch: Ints
    """Image i is made of the patches from `first_patch[i]` up to `first_patch[i + 1]`."""
    truth: NDArray[np.float32]
    blur_sizes: Ints
    blur_spares_boxes: NDArray[np.bool_]
    noise: NDArray[np.float32]
    background: float = 0.0
    """The grey level, from 0 to 1, of the pixels that no patch covers."""

    def select(self, images: slice) -> "AugmentParams":
        first_patch = self.first_patch[images.start : images.stop + 1]
        patches = slice(first_patch[0], first_patch[-1])
        by_patch = self.sources[patches], self.patches[patches], first_patch - first_patch[0]
        degradation = self.blur_sizes[images], self.blur_spares_boxes[images], self.noise[images]
        truth = self.truth[images]
        return AugmentParams(self.size, *by_patch, truth, *degradation, self.background)


def sample_colours(rng: Generator, settings: Settings, count: int) -> Patches:
    """Return patches with a random hue, saturation and exposure. Their other fields are zero."""
    patches = np.zeros(count, PATCH)
    patches["hue"] = rng.uniform(-1, 1, count) * settings.hue
    patches["saturation"] = sample_scales(rng, settings.saturation, count)
    patches["exposure"] = sample_scales(rng, settings.exposure, count)
    return patches


def sample_scales(rng: Generator, limit: float, count: int) -> Floats:
    """Sample factors from 1 to `limit`, and invert each with a probability of one half."""
    return (1 + (limit - 1) * rng.random(count)) ** (2 * rng.integers(2, size=count) - 1)


class InputSizes:
    """Chooses each iteration's input size. It varies only if the cfg sets `random`."""

    def __init__(self, settings: Settings, random: float, seed: int, first_iteration: int) -> None:
        self._settings, self._seed, self._first = settings, seed, first_iteration
        self._range = _DEFAULT_RANGE if random == 1 else random
        self._nominal = settings.width, settings.height
        self.largest = self._nominal
        if random:
            self.largest = self._scale_size(max(self._range, 1 / self._range))

    def __call__(self, iteration: int) -> tuple[int, int]:
        """Return (width, height). The largest size comes first, to expose any lack of memory."""
        period, into_period = divmod(iteration - self._first, _ITERATIONS_PER_SIZE)
        is_final = iteration - into_period > self._settings.max_batches - _FINAL_ITERATIONS
        if not self._range or period == 0 or is_final:
            return self.largest
        rng = make_rng(self._seed, RngStream.INPUT_SIZE, period)
        (scale,) = sample_scales(rng, self._range, 1)
        size = self._scale_size(scale)
        grew = any(side > nominal for side, nominal in zip(size, self._nominal, strict=True))
        return self._nominal if scale < 1 and grew else size

    def _scale_size(self, scale: float) -> tuple[int, int]:
        step = self._settings.resize_step
        width, height = (math.floor(scale * side / step + 1.5) * step for side in self._nominal)
        return width, height
