"""Darknet's classifier augmentation. It chooses crops and computes the truth, but draws no pixels.

A patch is one source image's share of an output image. Positions have (x, y) as their last axis.
"""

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
    sample_scales,
)
from dusknet.model.settings import Settings
from dusknet.ops.augment import Patches

_UNMIXED, _MIXUP, _CUTMIX, _MOSAIC = range(4)
_PATCHES = np.array([1, 2, 2, 4])  # The number of patches in an image, for each mode above.
_CUTMIX_SIDES = 0.3, 0.8
_BLUR_PROBABILITY, _DEFAULT_BLUR = 0.25, 15


class ClassificationAugmentation:
    def __init__(self, settings: Settings, image_classes: Ints, classes: int) -> None:
        self._settings, self._image_classes, self._classes = settings, image_classes, classes
        self._size = np.array([settings.width, settings.height])
        enabled = {_CUTMIX: settings.cutmix, _MOSAIC: settings.mosaic}
        modes = [mode for mode in enabled if enabled[mode]]
        self._modes = np.array(modes or [_MIXUP if settings.mixup else _UNMIXED])

    def sample(self, rng: Generator, sample_sources: SampleSources) -> AugmentParams:
        s, count = self._settings, self._settings.batch
        mixed = self._modes[rng.integers(len(self._modes), size=count)]
        mode = np.where(rng.random(count) < 0.5, mixed, _UNMIXED)
        first_patch = np.concatenate([[0], _PATCHES[mode].cumsum()])
        owner = np.repeat(np.arange(count), _PATCHES[mode])  # The output image of each patch.
        nth = np.arange(len(owner)) - first_patch[owner]
        sources = sample_sources(owner)

        patches = sample_colours(rng, s, len(owner))
        self._sample_crops(rng, patches, np.array([each.pixels.shape[1::-1] for each in sources]))
        windows = self._sample_windows(rng, mode[owner], nth, owner)
        patches["window"] = windows.reshape(-1, 4)
        patches["opacity"] = np.where((mode[owner] == _MIXUP) & (nth == 1), 0.5, 1)

        # In the truth, each patch's class is weighted by how much of the image the patch shows.
        # An image's first patch lies under the others, so it gets the weight that they leave.
        fractions = patches["opacity"] * ((windows[:, 1] - windows[:, 0]) / self._size).prod(1)
        fractions[nth == 0] = 1 - np.bincount(owner, fractions * (nth > 0))
        classes = self._image_classes[[source.number for source in sources]]
        truth = self._make_truth(owner, classes, fractions)

        blur = (_DEFAULT_BLUR if s.blur == 1 else s.blur) // 2 * 2 + 1
        blur_sizes = np.where(rng.random(count) < _BLUR_PROBABILITY, blur, 1)
        sharp, noise = np.zeros(count, np.bool_), np.zeros(count, np.float32)
        size = s.width, s.height
        return AugmentParams(size, sources, patches, first_patch, truth, blur_sizes, sharp, noise)

    def _sample_crops(self, rng: Generator, patches: Patches, source_sizes: Ints) -> None:
        """Scale each source's short side to a size in `crop_range`, and crop a rotated square."""
        s, count, side = self._settings, len(patches), self._size.max()
        aspect = np.ones(count) if s.center else sample_scales(rng, s.aspect, count)
        stretch = np.stack([aspect, np.ones(count)], 1)
        short = side if s.center else rng.integers(*s.crop_range, size=count, endpoint=True)
        # `pitch` is the number of source pixels for each output pixel.
        pitch = stretch * ((source_sizes * stretch).min(1) / short)[:, None]
        slack = np.maximum(source_sizes - side * pitch, 0) / 2
        offset = rng.uniform(-slack, slack)
        radians = np.radians(rng.uniform(-1, 1, count) * s.angle)
        if s.center:
            offset, radians = 0 * offset, 0 * radians

        step = pitch * side / self._size
        step[:, 0] *= np.where(s.flip & (rng.random(count) < 0.5), -1, 1)
        # `corner` is the crop's first pixel, relative to the source's centre and before rotation.
        corner = offset - step * (self._size - 1) / 2
        cos, sin = np.cos(radians)[:, None], np.sin(radians)[:, None] * [-1, 1]
        patches["step"], patches["shear"] = cos * step, sin * step[:, ::-1]
        patches["origin"] = (source_sizes - 1) / 2 + cos * corner + sin * corner[:, ::-1]

    def _sample_windows(self, rng: Generator, mode: Ints, nth: Ints, owner: Ints) -> Floats:
        """Return each patch's [[left, top], [right, bottom]] in output pixels."""
        windows = np.zeros((len(owner), 2, 2))
        windows[:, 1] = 1
        if (pasted := (mode == _CUTMIX) & (nth == 1)).any():
            sides = rng.uniform(*_CUTMIX_SIDES, (pasted.sum(), 2))
            start = rng.uniform(0, 1 - sides)
            windows[pasted] = np.stack([start, start + sides], 1)
        if (tiled := mode == _MOSAIC).any():
            cuts = rng.uniform(MIN_QUADRANT, 1 - MIN_QUADRANT, (owner[-1] + 1, 2))
            cut, second = cuts[owner], np.stack([nth % 2, nth // 2], 1) == 1
            quadrants = np.stack([np.where(second, cut, 0), np.where(second, 1, cut)], 1)
            windows[tiled] = quadrants[tiled]
        return np.round(windows * self._size)

    def _make_truth(self, owner: Ints, classes: Ints, fractions: Floats) -> NDArray[np.float32]:
        truth = np.zeros((self._settings.batch, self._classes), np.float32)
        np.add.at(truth, (owner, classes), fractions.astype(np.float32))
        if smoothing := self._settings.label_smooth_eps:
            truth += smoothing * ((1 - truth) / max(1, self._classes - 1) - truth)
        return truth
