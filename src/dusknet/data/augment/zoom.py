"""The detector augmentation that `zoom` selects. It places images and boxes, but draws no pixels.

Each source image is resized as for inference, zoomed, and laid on a grey background as a patch. A
scene is one patch, or a mosaic of four. An output image shows one scene, and with mixup a second
one at half opacity. Positions are in output pixels, in arrays whose last axis is (x, y).
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dusknet.data.augment.detection import concat_boxes, pack_truth, sample_blur_and_noise
from dusknet.data.augment.params import AugmentParams, Floats, Ints, SampleSources, sample_colours
from dusknet.data.resize import LETTERBOX_GREY, Resize
from dusknet.model.settings import Settings

_Size = tuple[int, int]
# Whether each image of a mosaic lies to the left of, and above, the point where the four meet.
_QUADRANTS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_SHIFT_PER_ZOOM = 0.2  # With zoom=0.5, an image shifts by up to a tenth of the input's size.
_MIN_BOX_PIXELS = 2
_MIN_VISIBLE_AREA = 0.1
_CAPACITY_QUANTILE = 0.99


class ZoomAugmentation:
    def __init__(self, settings: Settings, zoom: float, box_counts: Sequence[int]) -> None:
        self._settings, self._zoom, self._max_boxes = settings, zoom, max(box_counts)
        # A mosaic shows only part of its images, so room for four is enough with mixup too.
        images = len(_QUADRANTS) if settings.mosaic else 2 if settings.mixup_prob else 1
        self._capacity = _choose_capacity(box_counts, images)

    def sample(
        self, rng: Generator, is_mosaic_closed: bool, size: _Size, sample_sources: SampleSources
    ) -> AugmentParams:
        settings, count = self._settings, self._settings.batch
        is_mosaic = settings.mosaic and not is_mosaic_closed
        per_scene = len(_QUADRANTS) if is_mosaic else 1
        is_mixed = rng.random(count) < (0 if is_mosaic_closed else settings.mixup_prob)
        first_patch = per_scene * np.cumsum([0, *1 + is_mixed])
        owner = np.repeat(np.arange(count), np.diff(first_patch))  # The output image of each patch.
        sources = sample_sources(owner)
        source_sizes = [(source.pixels.shape[1], source.pixels.shape[0]) for source in sources]
        resized = [
            Resize.from_sizes(each, size, settings.letter_box).inner for each in source_sizes
        ]

        corner, extent = self._sample_placements(rng, np.array(resized), size, per_scene)
        flipped = (rng.random((len(owner), 1)) < 0.5) & [settings.flip, False]
        window = np.stack([corner, corner + extent]).clip(0, size)

        boxes, patch = concat_boxes(sources)
        centre = np.where(flipped[patch], 1 - boxes[:, :2], boxes[:, :2])
        centre, sides = corner[patch] + centre * extent[patch], boxes[:, 2:4] * extent[patch]
        low, high = np.stack([centre - sides / 2, centre + sides / 2]).clip(*window[:, patch])
        moved = np.column_stack([(low + high) / 2 / size, (high - low) / size, boxes[:, 4]])
        visible = _is_visible(high - low, sides)

        # If an image has more boxes than the truth can hold, leave its last patches out. Their
        # pixels go with their boxes, so that no object is shown without its label.
        boxes_before = np.searchsorted(patch[visible], np.arange(len(owner) + 1))
        fits = boxes_before[1:] - boxes_before[first_patch[owner]] <= self._capacity
        keys = rng.random((len(sources), self._max_boxes))
        truth = pack_truth(moved, patch, visible & fits[patch], owner, keys, self._capacity)

        patches = sample_colours(rng, settings, len(owner))
        # As in inference, the centres of the resized image's corner pixels are the source's own.
        last: Ints = np.array(source_sizes) - 1
        step = np.where(flipped, -last, last) / np.maximum(extent - 1, 1)
        patches["step"], patches["origin"] = step, flipped * last - corner * step
        patches["window"] = np.concatenate(window, 1) * fits[:, None]
        patches["fill"] = 255 * LETTERBOX_GREY
        is_second_scene = np.arange(len(owner)) - first_patch[owner] >= per_scene
        patches["opacity"] = np.where(is_second_scene, 0.5, 1)

        degradation = sample_blur_and_noise(rng, settings, truth, size)
        return AugmentParams(
            size, sources, patches, first_patch, truth, *degradation, background=LETTERBOX_GREY
        )

    def _sample_placements(
        self, rng: Generator, resized: Ints, size: _Size, per_scene: int
    ) -> tuple[Floats, Floats]:
        """Return the top left corner and the size of each zoomed source, in whole pixels."""
        count, scene = len(resized) // per_scene, np.arange(len(resized)) // per_scene
        zoom = 1 + self._zoom * rng.uniform(-1, 1, (count, 1))
        centre = 0.5 + self._zoom * _SHIFT_PER_ZOOM * rng.uniform(-1, 1, (count, 2))
        stretch = (1 + self._settings.stretch) ** rng.uniform(-1, 1, (len(resized), 3))
        extent = np.round(resized * zoom[scene] * stretch[:, :1] * stretch[:, 1:]).clip(min=1)
        if per_scene == 1:
            return np.floor(centre * size - extent / 2), extent
        # The smaller the images are, the nearer to the centre they meet, so that they stay in view.
        meeting_point = np.round((centre + zoom * rng.uniform(-0.5, 0.5, (count, 2))) * size)
        return meeting_point[scene] - extent * np.tile(_QUADRANTS, (count, 1)), extent


def _is_visible(clipped_sides: Floats, sides: Floats) -> NDArray[np.bool_]:
    """Return whether enough is left of each box after clipping.

    A box that passes has a width, so its x cannot be the 0 that ends the truth's list.
    """
    is_large = (clipped_sides >= _MIN_BOX_PIXELS).all(1)
    return np.logical_and(is_large, clipped_sides.prod(1) >= _MIN_VISIBLE_AREA * sides.prod(1))


def _choose_capacity(box_counts: Sequence[int], images: int) -> int:
    """Return how many boxes a training image may hold, if it combines `images` source images.

    The capacity holds the boxes of any one source, and of nearly every combination. The loss's
    cost grows with it, so it does not allow for the rare combination of the most crowded sources.
    """
    one_image = np.bincount(box_counts) / len(box_counts)
    together = reduce(np.convolve, [one_image] * images)
    return max(*box_counts, int(np.searchsorted(together.cumsum(), _CAPACITY_QUANTILE)))
