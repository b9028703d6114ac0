"""Darknet's classifier augmentation, as a plan: the patches to draw and the truth that results.

Arrays of positions have x, y as their last axis. No pixel is touched here.
"""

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
    sample_scales,
)
from dusknet.model.settings import Settings
from dusknet.ops.augment import Patches

_PLAIN, _MIXUP, _CUTMIX, _MOSAIC = range(4)
_PATCHES = np.array([1, 2, 2, 4])  # to an image of each kind
_CUTMIX_SIDES = 0.3, 0.8
_BLURRED_SHARE, _DEFAULT_BLUR = 0.25, 15


class ClassificationAugmentation:
    def __init__(self, settings: Settings, image_classes: Ints, classes: int) -> None:
        self._settings, self._image_classes, self._classes = settings, image_classes, classes
        self._size = np.array([settings.width, settings.height])
        mixes = [_CUTMIX] * settings.cutmix + [_MOSAIC] * settings.mosaic
        self._mixes = np.array(mixes or [_MIXUP if settings.mixup else _PLAIN])

    def plan(self, rng: Generator, draw: SampleSources) -> AugmentParams:
        s, count = self._settings, self._settings.batch
        mix = self._mixes[rng.integers(len(self._mixes), size=count)]
        kind = np.where(rng.random(count) < 0.5, mix, _PLAIN)
        first_patch = np.concatenate([[0], _PATCHES[kind].cumsum()])
        owner = np.repeat(np.arange(count), _PATCHES[kind])
        nth = np.arange(len(owner)) - first_patch[owner]
        sources = draw(owner)

        patches = sample_colours(rng, s, len(owner))
        self._aim(rng, patches, np.array([source.pixels.shape[1::-1] for source in sources]))
        windows = self._windows(rng, kind[owner], nth, owner)
        patches["window"] = windows.reshape(-1, 4)
        patches["opacity"] = np.where((kind[owner] == _MIXUP) & (nth == 1), 0.5, 1)

        # A class counts by how much of it shows. The first patch has what the others leave.
        shares = patches["opacity"] * ((windows[:, 1] - windows[:, 0]) / self._size).prod(1)
        shares[nth == 0] = 1 - np.bincount(owner, shares * (nth > 0))
        truth = self._truth(owner, self._image_classes[[each.number for each in sources]], shares)

        blur = (_DEFAULT_BLUR if s.blur == 1 else s.blur) // 2 * 2 + 1
        blur_sizes = np.where(rng.random(count) < _BLURRED_SHARE, blur, 1)
        spared, noise = np.zeros(count, np.bool_), np.zeros(count, np.float32)
        return AugmentParams(
            (s.width, s.height), sources, patches, first_patch, truth, blur_sizes, spared, noise
        )

    def _aim(self, rng: Generator, patches: Patches, source_sizes: Ints) -> None:
        """Scale each source's short side into the crop range, and cut a turned square from it."""
        s, count, side = self._settings, len(patches), self._size.max()
        aspect = np.ones(count) if s.center else sample_scales(rng, s.aspect, count)
        stretch = np.stack([aspect, np.ones(count)], 1)
        short = side if s.center else rng.integers(*s.crop_range, size=count, endpoint=True)
        pitch = (
            stretch * ((source_sizes * stretch).min(1) / short)[:, None]
        )  # source pixels a pixel
        room = np.maximum(source_sizes - side * pitch, 0) / 2
        slide, radians = rng.uniform(-room, room), np.radians(rng.uniform(-1, 1, count) * s.angle)
        if s.center:
            slide, radians = 0 * slide, 0 * radians

        step = pitch * side / self._size
        step[:, 0] *= np.where(s.flip & (rng.random(count) < 0.5), -1, 1)
        corner = slide - step * (self._size - 1) / 2  # from the source's centre, before the turn
        cos, sin = np.cos(radians)[:, None], np.sin(radians)[:, None] * [-1, 1]
        patches["step"], patches["shear"] = cos * step, sin * step[:, ::-1]
        patches["origin"] = (source_sizes - 1) / 2 + cos * corner + sin * corner[:, ::-1]

    def _windows(self, rng: Generator, kind: Ints, nth: Ints, owner: Ints) -> Floats:
        """(patches, 2, 2): the top left and bottom right of the pixels that each covers."""
        windows = np.zeros((len(owner), 2, 2))
        windows[:, 1] = 1
        if (pasted := (kind == _CUTMIX) & (nth == 1)).any():
            sides = rng.uniform(*_CUTMIX_SIDES, (pasted.sum(), 2))
            start = rng.uniform(0, 1 - sides)
            windows[pasted] = np.stack([start, start + sides], 1)
        if (tiled := kind == _MOSAIC).any():
            cuts = rng.uniform(SMALLEST_QUADRANT, 1 - SMALLEST_QUADRANT, (owner[-1] + 1, 2))
            cut, second = cuts[owner], np.stack([nth % 2, nth // 2], 1) == 1
            quadrants = np.stack([np.where(second, cut, 0), np.where(second, 1, cut)], 1)
            windows[tiled] = quadrants[tiled]
        return np.round(windows * self._size)

    def _truth(self, owner: Ints, classes: Ints, shares: Floats) -> NDArray[np.float32]:
        truth = np.zeros((self._settings.batch, self._classes), np.float32)
        np.add.at(truth, (owner, classes), shares.astype(np.float32))
        if doubt := self._settings.label_smooth_eps:
            truth += doubt * ((1 - truth) / max(1, self._classes - 1) - truth)
        return truth
