"""Darknet's detector augmentation. It chooses crops and moves the boxes, but draws no pixels.

A patch is one source image's share of an output image, such as a quadrant of a mosaic.
Positions are fractions of an image, in arrays whose last axis is (x, y).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dusknet.data.augment.params import (
    MIN_QUADRANT,
    AugmentParams,
    Floats,
    Ints,
    SampleSources,
    sample_colours,
)
from dusknet.data.cache import Source
from dusknet.formats.labels import Truth
from dusknet.model.layers.head import HeadOptions
from dusknet.model.settings import Settings
from dusknet.ops.augment import Patches

_Size = tuple[int, int]
_MOSAIC, _MIXUP = 4, 2  # The number of patches in an image of each mode.
_MIN_CROP = 0.05
BACKGROUND_BLUR = 17


@dataclass(frozen=True)
class _Views:
    """How each source image is cropped and placed. Every field has one row for each patch.

    Point u of the output image shows point `start + (u + shift) * extent` of the source image.
    """

    start: Floats
    extent: Floats
    shift: Floats
    flipped: NDArray[np.bool_]
    """Whether to mirror the source along (x, y) before cropping. The y entry is always False."""
    window: Floats
    """The output rectangle that each patch fills, as [[left, top], [right, bottom]]."""


class DetectionAugmentation:
    def __init__(self, settings: Settings, head: HeadOptions, max_boxes: int) -> None:
        self._settings, self._head, self._max_boxes = settings, head, max_boxes
        self._max_patches = _MOSAIC if settings.mosaic else _MIXUP if settings.mixup else 1
        self._capacity = max_boxes * self._max_patches

    def sample(
        self, rng: Generator, is_mosaic_closed: bool, size: _Size, sample_sources: SampleSources
    ) -> AugmentParams:
        count = self._settings.batch
        max_patches = 1 if is_mosaic_closed else self._max_patches
        patch_counts = np.where(rng.random(count) < 0.5, max_patches, 1)
        first_patch = np.concatenate([[0], patch_counts.cumsum()])
        owner = np.repeat(np.arange(count), patch_counts)  # The output image of each patch.
        sources = sample_sources(owner)
        source_sizes = np.array([source.pixels.shape[1::-1] for source in sources])

        low, high = MIN_QUADRANT, 1 - MIN_QUADRANT
        cut = (np.round(rng.uniform(low, high, (count, 2)) * size) / size)[owner]
        quadrant = np.arange(len(owner)) - first_patch[owner]
        insets = self._sample_insets(rng, source_sizes / size)
        views = self._sample_views(rng, insets, patch_counts[owner] == _MOSAIC, quadrant, cut)

        patches = self._make_patches(rng, views, source_sizes, size)
        patches["fill"] = [source.mean_colour for source in sources]
        patches["opacity"] = np.where((patch_counts[owner] == _MIXUP) & (quadrant == 1), 0.5, 1)
        truth = self._make_truth(rng, views, sources, owner, size)
        degradation = sample_blur_and_noise(rng, self._settings, truth, size)
        return AugmentParams(size, sources, patches, first_patch, truth, *degradation)

    def _sample_insets(self, rng: Generator, relative_sizes: Floats) -> Floats:
        """Return the fraction to crop from each side of each source. A negative fraction pads."""
        count, jitter = len(relative_sizes), self._head.jitter
        zoom = max(self._head.resize, 1 / self._head.resize)
        # A `resize` below 1 only zooms out.
        max_inset = (1 - 1 / zoom) / 2 if self._head.resize > 1 else 0
        insets = rng.uniform(-jitter, jitter, (2, count, 2))
        insets += rng.uniform((1 - zoom) / 2, max_inset, (2, count, 1))
        insets[:, (1 - insets.sum(0) < _MIN_CROP).any(1)] = 0
        if self._settings.letter_box:
            insets -= (relative_sizes.max(1, keepdims=True) / relative_sizes - 1) / 2
        return insets

    def _sample_views(
        self, rng: Generator, insets: Floats, tiled: NDArray[np.bool_], quadrant: Ints, cut: Floats
    ) -> _Views:
        before, after = insets
        count, extent, tiled = len(cut), 1 - before - after, tiled[:, None]
        # `second` marks the quadrants in the right half (x) and in the lower half (y).
        second = np.stack([quadrant % 2, quadrant // 2], 1) == 1

        # Move a mosaic's crop to a corner of its source half of the time. The top left quadrant
        # uses the top left corner, and so on.
        cornered = tiled & (rng.random((count, 1)) < 0.5)
        before = np.where(cornered, np.where(second, 1 - extent, 0), before)
        after = 1 - extent - before
        # Shift each crop so that its inner corner, not counting padding, meets the point `cut`
        # where the four quadrants join.
        shift = np.where(second, np.clip(-before, 0, cut), 1 - np.clip(-after, 0, 1 - cut)) - cut

        window = np.stack([np.where(tiled & second, cut, 0), np.where(tiled & ~second, cut, 1)], 1)
        flipped = (rng.random((count, 1)) < 0.5) & [self._settings.flip, False]
        return _Views(before, extent, shift * tiled, flipped, window)

    def _make_patches(
        self, rng: Generator, views: _Views, source_sizes: Ints, size: _Size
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

    def _make_truth(
        self, rng: Generator, views: _Views, sources: Sequence[Source], owner: Ints, size: _Size
    ) -> NDArray[np.float32]:
        boxes, patch = concat_boxes(sources)
        centre = np.where(views.flipped[patch], 1 - boxes[:, :2], boxes[:, :2])
        corners = np.stack([centre - boxes[:, 2:4] / 2, centre + boxes[:, 2:4] / 2])
        corners = ((corners - views.start[patch]) / views.extent[patch]).clip(0, 1)
        bounds = views.window[patch].swapaxes(0, 1) if self._settings.mosaic_bound else (0, 1)
        low, high = (corners - views.shift[patch]).clip(*bounds)
        moved = np.column_stack([(low + high) / 2, high - low, boxes[:, 4]])
        visible = ((high - low) * size >= 1).all(1)
        keys = rng.random((len(sources), self._max_boxes))
        return pack_truth(moved, patch, visible, owner, keys, self._capacity)


def concat_boxes(sources: Sequence[Source]) -> tuple[Truth, Ints]:
    """Return the boxes of all the sources, and the index of each box's patch."""
    boxes = np.concatenate([source.truth for source in sources])
    return boxes, np.repeat(np.arange(len(sources)), [len(source.truth) for source in sources])


def pack_truth(
    boxes: Floats, patch: Ints, keep: NDArray[np.bool_], owner: Ints, keys: Floats, capacity: int
) -> NDArray[np.float32]:
    """Return the (images, capacity, 5) truth that holds the boxes marked in `keep`.

    `patch` is each box's patch, and `owner` is each patch's image. An image's boxes are shuffled,
    since their order decides which of two gets the same anchor. `keys[p, n]` is the random sort
    key of patch p's nth box.
    """
    nth = np.arange(len(patch)) - np.searchsorted(patch, patch)
    kept = np.flatnonzero(keep)
    kept = kept[np.lexsort((keys[patch, nth][kept], owner[patch[kept]]))]
    image = owner[patch[kept]]
    truth = np.zeros((owner[-1] + 1, capacity, 5), np.float32)
    truth[image, np.arange(len(kept)) - np.searchsorted(image, image)] = boxes[kept]
    return truth


def sample_blur_and_noise(
    rng: Generator, settings: Settings, truth: NDArray[np.float32], size: _Size
) -> tuple[Ints, NDArray[np.bool_], NDArray[np.float32]]:
    """Return each image's blur size, whether its boxes stay sharp, and its noise's deviation.

    With `blur` set, a third of the images stay sharp, a third are blurred outside their boxes,
    and a third are blurred all over.
    """
    noisy = rng.random(len(truth)) < 0.5
    noise = (noisy * min(settings.gaussian_noise, 127) / 255).astype(np.float32)
    choice = rng.integers(3, size=len(truth)) * (settings.blur > 0)
    # A blur wider than an eighth of the smallest box would wipe that box out.
    smallest = np.where(truth[..., :1] > 0, truth[..., 2:4] * size, np.inf).min((1, 2))
    limited = np.minimum(settings.blur, smallest / 8).astype(np.int64)
    strength = np.where(choice == 2, limited, choice)
    return np.where(strength == 1, BACKGROUND_BLUR, strength // 2 * 2 + 1), strength == 1, noise
