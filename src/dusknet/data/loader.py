"""Augmented training batches. Each depends on the seed and its number alone."""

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
from dusknet.data.cache import DETAIL, ImageCache, Source, choose_cache_bytes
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
"""Inputs and truth."""

_BATCHES_AHEAD = 4
_EPOCHS_TO_PRELOAD = 3  # by then, 95 % of the images have been drawn anyway


class LoaderConfig(NamedTuple):
    iterations: range
    device: torch.device
    dtype: torch.dtype
    seed: int
    cache_bytes: int | None = None
    shard: Shard = UNSHARDED
    """Which images of each batch to make."""
    origin: int | None = None
    """The iteration that the run began with, if it is not the first of these."""


def load_detection_batches(
    data: LabelledImages, settings: Settings, head: HeadOptions, config: LoaderConfig
) -> Batches:
    sizes = InputSizes(settings, head.random, config.seed, config.origin or config.iterations.start)
    augmentation = DetectionAugmentation(settings, head, most_boxes=max(map(len, data.labels)))
    return _batches(
        data,
        (settings.batch, settings.channels, *sizes.largest[::-1]),
        lambda rng, iteration, draw: augmentation.plan(rng, sizes(iteration), draw),
        config,
    )


def load_classification_batches(
    data: ClassifiedImages, settings: Settings, classes: int, config: LoaderConfig
) -> Batches:
    augmentation = ClassificationAugmentation(settings, data.classes, classes)
    side = max(settings.width, settings.height, math.ceil(settings.crop_range[1] / DETAIL))
    return _batches(
        LabelledImages(data.images, [NO_BOXES] * len(data.images)),
        (settings.batch, settings.channels, side, side),
        lambda rng, _, draw: augmentation.plan(rng, draw),
        config,
    )


def _batches(
    data: LabelledImages,
    largest: tuple[int, int, int, int],
    plan_for: Callable[[np.random.Generator, int, SampleSources], AugmentParams],
    config: LoaderConfig,
) -> Batches:
    renderer, uploader = choose_renderer(config.device, largest[1]), Uploader(config.device)
    budget = choose_cache_bytes() if config.cache_bytes is None else config.cache_bytes
    store, own = ImageCache(data, largest[1:], budget), config.shard.of(largest[0])
    if config.shard == UNSHARDED and len(config.iterations) * largest[
        0
    ] >= _EPOCHS_TO_PRELOAD * len(data):
        store.preload()

    def prepare(iteration: int) -> tuple[AugmentParams, StagedBatch]:
        rng = make_rng(config.seed, RngStream.BATCH, iteration)

        def draw(owners: Ints) -> list[Source]:
            indices = rng.integers(len(data), size=len(owners)).tolist()
            start, stop = np.searchsorted(owners, (own.start, own.stop))
            before, after = (
                [*map(store.blank, each)] for each in (indices[:start], indices[stop:])
            )
            sources = enumerate(store.fetch(indices[start:stop]), start)
            readable = [draw_again(patch) if each.is_blank else each for patch, each in sources]
            return before + readable + after

        def draw_again(patch: int) -> Source:
            """Replace an unreadable image, without disturbing the batch's other random choices."""
            spare_rng = make_rng(config.seed, RngStream.REPLACEMENT, iteration, patch)
            while True:  # the store raises once most images have proved unreadable
                (source,) = store.fetch([int(spare_rng.integers(len(data)))])
                if not source.is_blank:
                    return source

        plan = plan_for(rng, iteration, draw).rows(own)
        with use_device(config.device):
            tables, pixels = renderer.prepare(plan)
            blurs = plan.blur_sizes, plan.blur_spares_boxes
            return plan, uploader.stage([plan.truth, *blurs, *tables], pixels)

    # With no pixels left to touch, threads would only take turns at the GIL with the steps.
    prepared = map_ahead_while(
        lambda: not renderer.takes_over(store), prepare, config.iterations, _BATCHES_AHEAD
    )
    with closing(store), closing(prepared):
        for iteration, (plan, parcel) in zip(config.iterations, prepared, strict=True):
            with use_device(config.device):
                truth, blur_sizes, spared, *drawing = uploader.upload(parcel)
                images = renderer.finish(plan, drawing, config.dtype)
                if plan.blur_sizes.max() > 1:
                    images = _blurred(images, truth, plan, blur_sizes, spared)
                for row in np.flatnonzero(plan.noise).tolist():
                    reseed(
                        config.device,
                        config.seed,
                        RngStream.PIXEL_NOISE,
                        iteration,
                        own.start + row,
                    )
                    deviation = images.new_full((1,), float(plan.noise[row]))
                    images[row] = add_noise(images[row, None], deviation)[0]
            yield images, truth


def _blurred(
    images: Tensor, truth: Tensor, plan: AugmentParams, sizes: Tensor, spared: Tensor
) -> Tensor:
    blurred = blur(images, sizes, int(plan.blur_sizes.max()))
    if not plan.blur_spares_boxes.any():
        return blurred
    return images.where(mask_boxes(truth, *images.shape[2:]) & spared.view(-1, 1, 1, 1), blurred)
