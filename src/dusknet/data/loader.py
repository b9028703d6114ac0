"""Augmented training batches for a detector."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from dusknet.data.augmentation import Augmentation, Plan
from dusknet.data.dataset import LabelledImages
from dusknet.data.image_store import ImageStore, default_cache_bytes
from dusknet.data.multiscale import InputSizes
from dusknet.data.renderers import choose_renderer
from dusknet.data.uploader import Uploader
from dusknet.data.workers import map_ahead
from dusknet.devices import on_device
from dusknet.layers.head import HeadOptions
from dusknet.ops.degrade import add_noise, blur, inside_boxes
from dusknet.settings import Settings

_BATCHES_AHEAD = 4


def detection_batches(
    data: LabelledImages,
    settings: Settings,
    head: HeadOptions,
    iterations: range,
    *,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
    cache_bytes: int | None = None,
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """Images and truth for each iteration. A batch depends on the seed and its number alone."""
    sizes = InputSizes(settings, head.random, seed, iterations.start)
    augmentation = Augmentation(settings, head, most_boxes=max(map(len, data.labels)))
    renderer, uploader = choose_renderer(device, settings.channels), Uploader(device)
    budget = default_cache_bytes() if cache_bytes is None else cache_bytes
    store = ImageStore(data, (settings.channels, *sizes.largest[::-1]), budget)

    def prepare(iteration: int) -> tuple[Plan, list[Tensor]]:
        rng = np.random.default_rng([seed, iteration])
        plan = augmentation.plan(
            rng, sizes(iteration), lambda n: store.fetch(rng.integers(len(data), size=n).tolist())
        )
        per_image = plan.truth, plan.blur_sizes, plan.blur_spares_boxes, plan.noise
        with on_device(device):
            return plan, uploader.stage(
                [*map(torch.from_numpy, per_image), *renderer.prepare(plan)]
            )

    with closing(store), closing(map_ahead(prepare, iterations, _BATCHES_AHEAD)) as prepared:
        for plan, staged in prepared:
            with on_device(device):
                truth, blur_sizes, spares_boxes, noise, *drawing = uploader.upload(staged)
                images = renderer.finish(plan, drawing, dtype)
            if settings.blur:
                sharp = inside_boxes(truth, *images.shape[2:]) & spares_boxes.view(-1, 1, 1, 1)
                images = images.where(sharp, blur(images, blur_sizes, int(plan.blur_sizes.max())))
            if settings.gaussian_noise:
                images = add_noise(images, noise)
            yield images, truth
