"""Training a GAN, and sampling the noise that its generator takes as input."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from dusknet.data.datasets import ClassifiedImages
from dusknet.data.loader import Batches, LoaderConfig, load_classification_batches
from dusknet.data.resize import check_takes_images
from dusknet.data.rng import RngStream, reseed
from dusknet.devices import compute_on
from dusknet.errors import DusknetError, add_location
from dusknet.formats.lists import list_images
from dusknet.log import log
from dusknet.model.layers.base import INPUT, LossLayer, Shape
from dusknet.model.loading import load_network
from dusknet.model.network import Network
from dusknet.model.settings import Settings
from dusknet.tasks.base import (
    TrainOptions,
    TrainSession,
    open_session,
    refuse_detector_augmentation,
)
from dusknet.training.adversarial import AdversarialLoss, AdversarialTrainer, find_image_layer
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.writer import CheckpointWriter
from dusknet.training.job import TrainJob
from dusknet.viz.draw import tile_pictures
from dusknet.viz.tensors import to_picture

_COLUMNS, _ROWS_OF_NOISE = 8, 4
_LOG_LINE = (
    "{iteration}: gen: {loss:f}, {average_loss:f} avg, adv: {other_losses[discriminator]:f}, "
    "{rate:f} rate, {seconds:f} seconds, {seen} images, {hours_left:f} hours left"
)


def sample_noise(count: int, shape: Shape, device: torch.device) -> Tensor:
    noise = torch.randn(count, *shape, device=device)
    return noise / torch.linalg.vector_norm(noise, dim=(1, 2, 3), keepdim=True)


def interpolate_noise(stops: Tensor, steps: int) -> Iterator[Tensor]:
    """Yield `steps` points along the arc from each unit vector in `stops` to the next."""
    t = torch.arange(1, steps + 1, device=stops.device).view(-1, 1, 1, 1) / steps
    for start, end in pairwise([*stops, stops[0]]):
        angle = math.acos(float((start * end).sum().clamp(-0.999999, 0.999999)))
        yield (((1 - t) * angle).sin() * start + (t * angle).sin() * end) / math.sin(angle)


class NetworkFiles(NamedTuple):
    cfg: str
    weights: str | None


@dataclass(frozen=True, kw_only=True)
class AdversarialOptions(TrainOptions):
    file: str
    """A list or a folder of training images."""
    backup: str = "backup"
    adversarial_weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class StyleOptions(AdversarialOptions):
    style: str
    adversarial_weight: float = 100.0
    feature_weight: float = 1e-5


def train_image_to_image(
    generator: NetworkFiles,
    discriminator: NetworkFiles,
    options: AdversarialOptions,
    callback: Callback,
) -> Path:
    """Train a generator to restore real images from shrunken or grey copies of them."""
    with open_session(options) as session:
        pair = _Pair(session, generator, discriminator, options)
        check_takes_images(pair.generator)
        rule = AdversarialLoss(own_loss=True, adversarial_weight=options.adversarial_weight)
        shape = pair.generator.shapes[INPUT]

        def degrade(real: Tensor) -> Tensor:
            if shape.channels == 1:
                real = to_grey(real)
            return real if real.shape[2:] == shape[1:] else F.adaptive_avg_pool2d(real, shape[1:])

        return pair.train(rule, partial(pair.load_from_real, degrade), callback)


def train_from_noise(
    generator: NetworkFiles,
    discriminator: NetworkFiles,
    options: AdversarialOptions,
    callback: Callback,
) -> Path:
    with open_session(options) as session:
        pair = _Pair(session, generator, discriminator, options)
        rule = AdversarialLoss(shuffles=False, adversarial_weight=options.adversarial_weight)
        return pair.train(rule, pair.load_from_noise, callback)


def train_style(
    features: NetworkFiles,
    generator: NetworkFiles,
    discriminator: NetworkFiles,
    options: StyleOptions,
    callback: Callback,
) -> Path:
    with open_session(options) as session:
        pair = _Pair(session, generator, discriminator, options)
        if (shape := pair.generator.shapes[INPUT]) != pair.image:
            cause = f"takes {shape} and makes {pair.image}, but style transfer keeps the shape"
            raise pair.generator.net_section.make_error(cause, "width")
        styles = list_images(options.style)
        rule = AdversarialLoss(
            real=0.99,
            fake=0.01,
            adversarial_weight=options.adversarial_weight,
            features=_load_feature_network(features, shape, options.dialect).to(pair.device),
            feature_weight=options.feature_weight,
        )

        def batches(config: LoaderConfig) -> Batches:
            recipe = pair.generator.settings
            contents = pair.load_crops(pair.images, recipe, config)
            examples = pair.load_crops(styles, recipe, config._replace(seed=config.seed + 1))
            with closing(contents), closing(examples):
                yield from ((a, b) for (a, _), (b, _) in zip(contents, examples, strict=True))

        return pair.train(rule, batches, callback)


def to_grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


class _Pair:
    def __init__(
        self,
        session: TrainSession,
        generator: NetworkFiles,
        discriminator: NetworkFiles,
        options: AdversarialOptions,
    ) -> None:
        self._session, self._options = session, options
        self.device = session.device
        self.generator = session.load_network(*generator)
        self.discriminator = session.load_network(*discriminator)
        refuse_detector_augmentation(self.generator)
        refuse_detector_augmentation(self.discriminator)
        self._layer = find_image_layer(self.generator)
        self.image = self.generator.shapes[self._layer]
        if not any(list(each.parameters()) for each in self.generator.layers[: self._layer + 1]):
            cause = "this first layer with three channels is the image, but no weights lead to it"
            raise self.generator.layers[self._layer].section.make_error(cause)
        self.images = list_images(options.file)
        self._first_batch: tuple[Tensor, Tensor] | None = None

    def load_crops(self, images: list[Path], recipe: Settings, config: LoaderConfig) -> Batches:
        """Load batches at the generated image's size, with a classifier's augmentation."""
        channels, height, width = self.image
        batch = self.generator.settings.batch
        settings = replace(recipe, channels=channels, height=height, width=width, batch=batch)
        unlabelled = ClassifiedImages(images, np.zeros(len(images), int))
        return load_classification_batches(unlabelled, settings, 1, config)

    def load_from_real(self, inputs: Callable[[Tensor], Tensor], config: LoaderConfig) -> Batches:
        with closing(self.load_crops(self.images, self.generator.settings, config)) as crops:
            yield from ((inputs(real), real) for real, _ in crops)

    def load_from_noise(self, config: LoaderConfig) -> Batches:
        batch, shape = self.generator.settings.batch, self.generator.shapes[INPUT]
        with closing(self.load_crops(self.images, self.discriminator.settings, config)) as crops:
            for iteration, (real, _) in zip(config.iterations, crops, strict=True):
                reseed(self.device, config.seed, RngStream.GENERATOR_INPUT, iteration)
                yield sample_noise(batch, shape, self.device)[config.shard.get_slice(batch)], real

    def train(
        self, rule: AdversarialLoss, batches: Callable[[LoaderConfig], Batches], callback: Callback
    ) -> Path:
        later = self.generator.layers[self._layer + 1 :]
        if not rule.own_loss and any(not isinstance(each, LossLayer) for each in later):
            cause = "the image is taken before this layer, so the rest is not trained"
            later[0].section.warn(cause)
        nets, options = (self.generator, self.discriminator), self._options
        trainer = AdversarialTrainer(*nets, rule, options.precision, self._session.process_group)
        writer = CheckpointWriter(nets, Path(options.backup), draw_samples=self._draw_samples)
        load = partial(self._keep_first_batch, batches)
        epoch_size = len(self.images)
        job = TrainJob("adversarial", _LOG_LINE, epoch_size, load, writer, loss_should_fall=False)
        return self._session.train(trainer, job, callback)

    def _keep_first_batch(
        self, batches: Callable[[LoaderConfig], Batches], config: LoaderConfig
    ) -> Batches:
        with closing(batches(config)) as loaded:
            for batch in loaded:
                self._first_batch = self._first_batch or batch
                yield batch

    def _draw_samples(self) -> Image | None:
        """Return a picture of the first batch's inputs, generated images and real images."""
        if self._first_batch is None:
            return None
        inputs, real = self._first_batch
        from_noise = min(inputs.shape[2:]) == 1 or inputs.shape[1] not in (1, 3)
        inputs = inputs[: _COLUMNS * (_ROWS_OF_NOISE if from_noise else 1)].float()
        with torch.no_grad(), compute_on(self.device):
            (generated,) = self.generator.eval().run_layers(inputs, [self._layer])
        rows = [generated]
        if not from_noise:
            rows.insert(0, F.interpolate(inputs, generated.shape[2:]))
        images = [image for row in (*rows, real[:_COLUMNS]) for image in row]
        return tile_pictures([*map(to_picture, images)], min(_COLUMNS, len(real)))


def _load_feature_network(files: NetworkFiles, image: Shape, dialect: str | None) -> Network:
    # Without a weights file the filters are random. Fix the seed, so that they are the same on
    # every rank and after resuming.
    torch.default_generator.manual_seed(0)
    net = load_network(files.cfg, files.weights, dialect)
    if len(net.layers) < 2:
        raise DusknetError("needs two layers: its features are the last but one's", files.cfg)
    if files.weights is None:
        cause = "has no weights, so the features are those of random filters"
        log.warning(add_location(cause, files.cfg))
    net.eval().infer_shape(len(net.layers) - 2, image)
    return net
