"""Augmented training batches. Each depends on the seed and its number alone."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dusknet.data.box_augmentation import BoxAugmentation
from dusknet.data.class_augmentation import ClassAugmentation
from dusknet.data.class_labels import ClassifiedImages
from dusknet.data.dataset import NO_BOXES, LabelledImages
from dusknet.data.image_store import DETAIL, ImageStore, default_cache_bytes
from dusknet.data.multiscale import InputSizes
from dusknet.data.plan import Draw, Plan
from dusknet.data.renderers import choose_renderer
from dusknet.data.uploader import Uploader
from dusknet.data.workers import map_ahead
from dusknet.devices import on_device
from dusknet.layers.head import HeadOptions
from dusknet.ops.degrade import add_noise, blur, inside_boxes
from dusknet.settings import Settings

Batches = Generator[tuple[Tensor, Tensor], None, None]
"""Inputs and truth."""

_BATCHES_AHEAD = 4


class Feed(NamedTuple):
    iterations: range
    device: torch.device
    dtype: torch.dtype
    seed: int
    cache_bytes: int | None = None


def detection_batches(
    data: LabelledImages, settings: Settings, head: HeadOptions, feed: Feed
) -> Batches:
    sizes = InputSizes(settings, head.random, feed.seed, feed.iterations.start)
    augmentation = BoxAugmentation(settings, head, most_boxes=max(map(len, data.labels)))
    return _batches(
        data,
        (settings.channels, *sizes.largest[::-1]),
        lambda rng, iteration, draw: augmentation.plan(rng, sizes(iteration), draw),
        feed,
    )


def class_batches(data: ClassifiedImages, settings: Settings, classes: int, feed: Feed) -> Batches:
    augmentation = ClassAugmentation(settings, data.classes, classes)
    side = max(settings.width, settings.height, math.ceil(settings.crop_range[1] / DETAIL))
    return _batches(
        LabelledImages(data.images, [NO_BOXES] * len(data.images)),
        (settings.channels, side, side),
        lambda rng, _, draw: augmentation.plan(rng, draw),
        feed,
    )


def _batches(
    data: LabelledImages,
    largest: tuple[int, int, int],
    plan_for: Callable[[np.random.Generator, int, Draw], Plan],
    feed: Feed,
) -> Batches:
    renderer, uploader = choose_renderer(feed.device, largest[0]), Uploader(feed.device)
    budget = default_cache_bytes() if feed.cache_bytes is None else feed.cache_bytes
    store = ImageStore(data, largest, budget)

    def prepare(iteration: int) -> tuple[Plan, list[Tensor], list[Tensor]]:
        rng = np.random.default_rng([feed.seed, iteration])
        plan = plan_for(
            rng, iteration, lambda n: store.fetch(rng.integers(len(data), size=n).tolist())
        )
        degrades = plan.blur_sizes.max() > 1 or plan.noise.any()
        harms = [plan.blur_sizes, plan.blur_spares_boxes, plan.noise] if degrades else []
        with on_device(feed.device):
            drawing = uploader.stage([torch.from_numpy(plan.truth), *renderer.prepare(plan)])
            return plan, drawing, uploader.stage([*map(torch.from_numpy, harms)])

    with closing(store), closing(map_ahead(prepare, feed.iterations, _BATCHES_AHEAD)) as prepared:
        for plan, staged, harms in prepared:
            with on_device(feed.device):
                truth, *drawing = uploader.upload(staged)
                images = renderer.finish(plan, drawing, feed.dtype)
                if harms:
                    images = _degraded(images, truth, plan, *uploader.upload(harms))
            yield images, truth


def _degraded(
    images: Tensor, truth: Tensor, plan: Plan, blur_sizes: Tensor, spared: Tensor, noise: Tensor
) -> Tensor:
    if (largest := int(plan.blur_sizes.max())) > 1:
        sharp, images = images, blur(images, blur_sizes, largest)
        if plan.blur_spares_boxes.any():
            kept = inside_boxes(truth, *images.shape[2:]) & spared.view(-1, 1, 1, 1)
            images = sharp.where(kept, images)
    return add_noise(images, noise) if plan.noise.any() else images
