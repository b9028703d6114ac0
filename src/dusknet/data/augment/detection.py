"""Darknet's detector augmentation, as a plan: the patches to draw and the boxes that result.

Positions are fractions of an image, in arrays whose last axis is x, y. No pixel is touched here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dusknet.data.augment.params import (
    SMALLEST_QUADRANT,
    AugmentParams,
    Floats,
    Ints,
    SampleSources,
    sample_colours,
)
from dusknet.data.cache import Source
from dusknet.model.layers.head import HeadOptions
from dusknet.model.settings import Settings
from dusknet.ops.augment import Patches

_MOSAIC, _MIXUP = 4, 2  # patches to an image
_SMALLEST_CROP = 0.05
BACKGROUND_BLUR = 17


@dataclass(frozen=True)
class _Views:
    """For each patch: the point u of the output shows `start + (u + shift) * extent`."""

    start: Floats
    extent: Floats
    shift: Floats
    flipped: NDArray[np.bool_]
    """The source is mirrored first. Only ever true for x."""
    window: Floats
    """(patches, 2, 2): the top left and bottom right of the part of the output that it fills."""


class DetectionAugmentation:
    def __init__(self, settings: Settings, head: HeadOptions, most_boxes: int) -> None:
        self._settings, self._head, self._most_boxes = settings, head, most_boxes
        self._most_patches = _MOSAIC if settings.mosaic else _MIXUP if settings.mixup else 1
        self._capacity = most_boxes * self._most_patches

    def plan(self, rng: Generator, size: tuple[int, int], draw: SampleSources) -> AugmentParams:
        count = self._settings.batch
        parts = np.where(rng.random(count) < 0.5, self._most_patches, 1)
        first_patch = np.concatenate([[0], parts.cumsum()])
        owner = np.repeat(np.arange(count), parts)
        sources = draw(owner)
        source_sizes = np.array([source.pixels.shape[1::-1] for source in sources])

        low, high = SMALLEST_QUADRANT, 1 - SMALLEST_QUADRANT
        cut = (np.round(rng.uniform(low, high, (count, 2)) * size) / size)[owner]
        quadrant = np.arange(len(owner)) - first_patch[owner]
        before, after = self._margins(rng, source_sizes / size)
        views = self._views(rng, before, after, parts[owner] == _MOSAIC, quadrant, cut)

        patches = self._patches(rng, views, source_sizes, size)
        patches["fill"] = [source.mean_colour for source in sources]
        patches["opacity"] = np.where((parts[owner] == _MIXUP) & (quadrant == 1), 0.5, 1)
        truth = self._truth(rng, views, sources, owner, size)
        noisy = rng.random(count) < 0.5
        noise = (noisy * min(self._settings.gaussian_noise, 127) / 255).astype(np.float32)
        return AugmentParams(
            size, sources, patches, first_patch, truth, *self._blur(rng, truth, size), noise
        )

    def _margins(self, rng: Generator, relative_sizes: Floats) -> Floats:
        """What to crop before and after each source, on both axes. A negative margin pads."""
        count, jitter = len(relative_sizes), self._head.jitter
        zoom = max(self._head.resize, 1 / self._head.resize)
        most = (1 - 1 / zoom) / 2 if self._head.resize > 1 else 0  # below 1 it only zooms out
        margins = rng.uniform(-jitter, jitter, (2, count, 2))
        margins += rng.uniform((1 - zoom) / 2, most, (2, count, 1))
        margins[:, (1 - margins.sum(0) < _SMALLEST_CROP).any(1)] = 0
        if self._settings.letter_box:
            margins -= (relative_sizes.max(1, keepdims=True) / relative_sizes - 1) / 2
        return margins

    def _views(
        self,
        rng: Generator,
        before: Floats,
        after: Floats,
        tiled: NDArray[np.bool_],
        quadrant: Ints,
        cut: Floats,
    ) -> _Views:
        count, extent, tiled = len(cut), 1 - before - after, tiled[:, None]
        second = np.stack([quadrant % 2, quadrant // 2], 1) == 1  # the right, or the lower, half

        # Half of a mosaic's crops slide until they touch their source's outer corner.
        slid = tiled & (rng.random((count, 1)) < 0.5)
        before = np.where(slid, np.where(second, 1 - extent, 0), before)
        after = 1 - extent - before
        # Each crop meets the cut with its inner corner, less any padding there.
        shift = np.where(second, np.clip(-before, 0, cut), 1 - np.clip(-after, 0, 1 - cut)) - cut

        window = np.stack([np.where(tiled & second, cut, 0), np.where(tiled & ~second, cut, 1)], 1)
        flipped = (rng.random((count, 1)) < 0.5) & [self._settings.flip, False]
        return _Views(before, extent, shift * tiled, flipped, window)

    def _patches(
        self, rng: Generator, views: _Views, source_sizes: Ints, size: tuple[int, int]
    ) -> Patches:
        count = len(source_sizes)
        corner = views.start + views.shift * views.extent
        step = np.where(views.flipped, -views.extent, views.extent) * source_sizes / size
        patches = sample_colours(rng, self._settings, count)
        patches["step"] = step
        # Pixels are sampled at their centres.
        corner = np.where(views.flipped, 1 - corner, corner) * source_sizes
        patches["origin"] = corner + step / 2 - 0.5
        patches["window"] = np.round(views.window * size).reshape(count, 4)
        return patches

    def _truth(
        self,
        rng: Generator,
        views: _Views,
        sources: Sequence[Source],
        owner: Ints,
        size: tuple[int, int],
    ) -> NDArray[np.float32]:
        boxes = np.concatenate([source.truth for source in sources])
        patch = np.repeat(np.arange(len(sources)), [len(source.truth) for source in sources])
        centre = np.where(views.flipped[patch], 1 - boxes[:, :2], boxes[:, :2])
        corners = np.stack([centre - boxes[:, 2:4] / 2, centre + boxes[:, 2:4] / 2])
        corners = ((corners - views.start[patch]) / views.extent[patch]).clip(0, 1)
        bounds = views.window[patch].swapaxes(0, 1) if self._settings.mosaic_bound else (0, 1)
        low, high = (corners - views.shift[patch]).clip(*bounds)
        moved = np.column_stack([(low + high) / 2, high - low, boxes[:, 4]])

        # Shuffled, because order decides which of two colliding boxes wins.
        nth = np.arange(len(patch)) - np.searchsorted(patch, patch)
        lots = rng.random((len(sources), self._most_boxes))[patch, nth]
        kept = np.flatnonzero(((high - low) * size >= 1).all(1))
        kept = kept[np.lexsort((lots[kept], owner[patch[kept]]))]
        image = owner[patch[kept]]
        truth = np.zeros((self._settings.batch, self._capacity, 5), np.float32)
        truth[image, np.arange(len(kept)) - np.searchsorted(image, image)] = moved[kept]
        return truth

    def _blur(
        self, rng: Generator, truth: NDArray[np.float32], size: tuple[int, int]
    ) -> tuple[Ints, NDArray[np.bool_]]:
        """A third of the images stay sharp, a third keep only their objects sharp."""
        choice = rng.integers(3, size=len(truth)) * (self._settings.blur > 0)
        # A blur wider than an eighth of the smallest box would wipe that box out.
        smallest = np.where(truth[..., :1] > 0, truth[..., 2:4] * size, np.inf).min((1, 2))
        whole = np.minimum(self._settings.blur, smallest / 8).astype(np.int64)
        strength = np.where(choice == 2, whole, choice)
        return np.where(strength == 1, BACKGROUND_BLUR, strength // 2 * 2 + 1), strength == 1
