"""The training loader. Each augmented batch depends only on the seed and the iteration."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.data.augment.classification import ClassificationAugmentation
from dusknet.data.augment.detection import DetectionAugmentation
from dusknet.data.augment.params import AugmentParams, InputSizes, Ints, SampleSources
from dusknet.data.augment.render import choose_renderer
from dusknet.data.augment.zoom import ZoomAugmentation
from dusknet.data.cache import OVERSAMPLING, ImageCache, Source, choose_cache_bytes
from dusknet.data.datasets import NO_BOXES, ClassifiedImages, LabelledImages
from dusknet.data.prefetch import map_ahead_while
from dusknet.data.rng import RngStream, make_rng, reseed
from dusknet.data.shard import UNSHARDED, Shard
from dusknet.data.uploader import StagedBatch, Uploader
from dusknet.devices import use_device
from dusknet.model.layers.head import HeadOptions
from dusknet.model.settings import Settings
from dusknet.ops.augment import add_noise, blur, mask_boxes

Batches = Generator[tuple[Tensor, Tensor], None, None]
"""Yields the inputs and the truth of each batch."""

_BATCHES_AHEAD = 4
# A run of at least this many epochs preloads all images, since it would read 95 % of them anyway.
_MIN_EPOCHS_TO_PRELOAD = 3


class LoaderConfig(NamedTuple):
    iterations: range
    device: torch.device
    dtype: torch.dtype
    seed: int
    cache_bytes: int | None = None
    shard: Shard = UNSHARDED
    origin: int | None = None
    """The iteration at which the run first started, if that is not `iterations.start`."""


def load_detection_batches(
    data: LabelledImages,
    settings: Settings,
    head: HeadOptions,
    config: LoaderConfig,
    get_latest_settings: Callable[[], Settings] | None = None,
) -> Batches:
    """Yield the batches. `get_latest_settings` is for a schedule that changes during the run."""
    sizes = InputSizes(settings, head.random, config.seed, config.origin or config.iterations.start)
    box_counts = [len(boxes) for boxes in data.labels]
    augmentation = (
        DetectionAugmentation(settings, head, max(box_counts))
        if settings.zoom is None
        else ZoomAugmentation(settings, settings.zoom, box_counts)
    )

    def sample(rng: np.random.Generator, iteration: int, fetch: SampleSources) -> AugmentParams:
        latest = get_latest_settings() if get_latest_settings else settings
        return augmentation.sample(rng, latest.is_mosaic_closed(iteration), sizes(iteration), fetch)

    return _load_batches(
        data,
        (settings.batch, settings.channels, *sizes.largest[::-1]),
        sample,
        config,
        # Darknet's jitter can crop to a small part of an image, so it keeps the larger size.
        letter_box=settings.letter_box and settings.zoom is not None,
    )


def load_classification_batches(
    data: ClassifiedImages, settings: Settings, classes: int, config: LoaderConfig
) -> Batches:
    augmentation = ClassificationAugmentation(settings, data.classes, classes)
    side = max(settings.width, settings.height, math.ceil(settings.crop_range[1] / OVERSAMPLING))
    return _load_batches(
        LabelledImages(data.images, [NO_BOXES] * len(data.images)),
        (settings.batch, settings.channels, side, side),
        lambda rng, _, sample_sources: augmentation.sample(rng, sample_sources),
        config,
    )


def _load_batches(
    data: LabelledImages,
    max_shape: tuple[int, int, int, int],
    sample_params: Callable[[np.random.Generator, int, SampleSources], AugmentParams],
    config: LoaderConfig,
    letter_box: bool = False,
) -> Batches:
    batch, device = max_shape[0], config.device
    renderer, uploader = choose_renderer(device, max_shape[1]), Uploader(device)
    budget = choose_cache_bytes() if config.cache_bytes is None else config.cache_bytes
    cache = ImageCache(data, max_shape[1:], budget, letter_box)
    own = config.shard.get_slice(batch)
    images_drawn = len(config.iterations) * batch
    if config.shard == UNSHARDED and images_drawn >= _MIN_EPOCHS_TO_PRELOAD * len(data):
        cache.preload()

    def prepare(iteration: int) -> tuple[AugmentParams, StagedBatch]:
        rng = make_rng(config.seed, RngStream.BATCH, iteration)

        def sample_sources(owners: Ints) -> list[Source]:
            indices = rng.integers(len(data), size=len(owners)).tolist()
            start, stop = np.searchsorted(owners, (own.start, own.stop))
            before = [cache.make_blank(index) for index in indices[:start]]
            after = [cache.make_blank(index) for index in indices[stop:]]
            sources = enumerate(cache.fetch(indices[start:stop]), start)
            readable = [resample(patch) if each.is_blank else each for patch, each in sources]
            return before + readable + after

        def resample(patch: int) -> Source:
            """Replace an unreadable image, without changing the batch's other random choices."""
            retry_rng = make_rng(config.seed, RngStream.REPLACEMENT, iteration, patch)
            while True:  # This ends, because the cache raises if most images are unreadable.
                (source,) = cache.fetch([int(retry_rng.integers(len(data)))])
                if not source.is_blank:
                    return source

        params = sample_params(rng, iteration, sample_sources).select(own)
        with use_device(device):
            tables, pixels = renderer.prepare(params)
            blurs = params.blur_sizes, params.blur_spares_boxes
            return params, uploader.stage([params.truth, *blurs, *tables], pixels)

    # Once the whole data set is on the device, prefetch threads would only contend for the GIL.
    prepared = map_ahead_while(
        lambda: not renderer.try_make_resident(cache), prepare, config.iterations, _BATCHES_AHEAD
    )
    with closing(cache), closing(prepared):
        for iteration, (params, staged) in zip(config.iterations, prepared, strict=True):
            with use_device(device):
                truth, blur_sizes, spares_boxes, *uploaded = uploader.upload(staged)
                images = renderer.finish(params, uploaded, config.dtype)
                if params.blur_sizes.max() > 1:
                    images = _apply_blur(images, truth, params, blur_sizes, spares_boxes)
                for row in np.flatnonzero(params.noise).tolist():
                    reseed(device, config.seed, RngStream.PIXEL_NOISE, iteration, own.start + row)
                    deviation = images.new_full((1,), float(params.noise[row]))
                    images[row] = add_noise(images[row, None], deviation)[0]
            yield images, truth


def _apply_blur(
    images: Tensor, truth: Tensor, params: AugmentParams, sizes: Tensor, spares_boxes: Tensor
) -> Tensor:
    blurred = blur(images, sizes, int(params.blur_sizes.max()))
    if not params.blur_spares_boxes.any():
        return blurred
    sharp = mask_boxes(truth, *images.shape[2:]) & spares_boxes.view(-1, 1, 1, 1)
    return images.where(sharp, blurred)
