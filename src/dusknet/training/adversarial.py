"""One training iteration of a generator and its discriminator."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dusknet.data.rng import RngStream, reseed
from dusknet.devices import to_full_precision
from dusknet.errors import DusknetError
from dusknet.model.layers.base import INPUT, LossLayer, Shape
from dusknet.model.layers.softmax import Softmax
from dusknet.model.network import Network
from dusknet.ops.straight_through import straight_through
from dusknet.training.distributed.group import SINGLE_PROCESS, ProcessGroup
from dusknet.training.schedule import compute_learning_rate
from dusknet.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class AdversarialLoss:
    """A GAN's loss options. `real` and `fake` are the discriminator's target values."""

    real: float = 1.0
    fake: float = 0.0
    adversarial_weight: float = 1.0
    own_loss: bool = False
    """Whether the generator's own loss layers compare its output with the real images."""
    features: Network | None = None
    """A frozen network for a perceptual loss between the generator's input and output images."""
    feature_weight: float = 1.0
    shuffles: bool = True
    """If False, the discriminator sees all the real images first, and then the generated ones."""


def find_image_layer(generator: Network) -> int:
    for index in range(len(generator.layers)):
        if generator.shapes[index].channels == 3:
            return index
    cause = "is not a generator: none of its layers has three output channels"
    raise DusknetError(cause, generator.net_section.path)


class AdversarialTrainer(Trainer):
    """Trains a GAN. `step` takes the generator's inputs as `images`, and real images as `truth`."""

    def __init__(
        self,
        generator: Network,
        discriminator: Network,
        rule: AdversarialLoss,
        precision: str | None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._rule, self._image_layer = rule, find_image_layer(generator)
        _check_pair(generator, discriminator, generator.shapes[self._image_layer])
        super().__init__(generator, precision=precision, process_group=process_group)
        self._discriminator = _DiscriminatorTrainer(discriminator, self, precision)
        # Freeze the discriminator so that the generator's loss cannot train it. Its own trainer
        # is not affected, because it computes gradients for `Optimizer.leaves`, not the parameters.
        discriminator.requires_grad_(False).train()
        if rule.features is not None:
            rule.features.requires_grad_(False).eval()
        self._label_count = math.prod(discriminator.shapes[len(discriminator.layers) - 1])
        shape = self._shard_size, *generator.shapes[self._image_layer]
        self._generated = torch.zeros(shape, dtype=self.dtype, device=self.device)

    def step(self, images: Tensor, truth: Tensor) -> Tensor:  # type: ignore[override]
        cost = super().step(images, truth)
        real = self.process_group.concatenate(truth.to(self._generated))
        both = torch.cat([real, self.process_group.concatenate(self._generated)])
        if self.seed is not None:
            reseed(self.device, self.seed, RngStream.SHUFFLE, self.iteration)
        make_order = torch.randperm if self._rule.shuffles else torch.arange
        critic, costs = self._discriminator, []
        for batch in make_order(len(both), device=self.device).split(critic.net.settings.batch):
            rows = batch[self.process_group.shard.get_slice(len(batch))]
            labels = torch.where(rows < len(real), self._rule.real, self._rule.fake)
            costs.append(critic.step(both[rows], labels[:, None].expand(-1, self._label_count)))
        self.other_costs = {"discriminator": torch.stack(costs).mean()}
        return cost

    @property
    def skipped_in_a_row(self) -> Tensor:
        return super().skipped_in_a_row.maximum(self._discriminator.skipped_in_a_row)

    @property
    def members(self) -> list[Trainer]:
        return [self, self._discriminator]

    def _compute_loss(self, images: Tensor, truth: Tensor, seen: Tensor, *_: Tensor) -> Tensor:
        rule = self._rule
        own_truth = truth if rule.own_loss else None
        cost, (image,) = self.net.compute_loss_and_outputs(
            images, own_truth, seen, [self._image_layer]
        )
        # Append this micro-batch's images to `_generated` and drop the oldest ones. Writing at a
        # moving offset instead would need a different CUDA graph for each micro-batch.
        self._generated.copy_(torch.cat([self._generated[len(image) :], image.detach()]))
        if rule.features is not None:
            cost = _compute_feature_loss(rule.features, images, image, rule.feature_weight)
        labels = truth.new_full((len(image), self._label_count), rule.real)
        image = _scale_gradient(image, rule.adversarial_weight)
        adversarial = self._discriminator.net.loss(image, labels, seen)
        return adversarial if cost is None else straight_through(cost, cost + adversarial)


class _DiscriminatorTrainer(Trainer):
    """A trainer whose learning rate depends on the generator's iteration, not on its own."""

    _network_index = 1

    def __init__(self, net: Network, generator: Trainer, precision: str | None) -> None:
        super().__init__(net, precision=precision, process_group=generator.process_group)
        self._generator = generator
        self._schedule = replace(net.settings, max_batches=generator.net.settings.max_batches)

    @property
    def rate(self) -> float:
        return self.rate_factor * compute_learning_rate(self._schedule, self._generator.iteration)

    def subdivide(self) -> None:
        """Free memory by subdividing whichever of the two networks has larger micro-batches."""
        if self._generator.micro_batch_size >= self.micro_batch_size:
            self._generator.subdivide()
        else:
            super().subdivide()


def _compute_feature_loss(
    features: Network, original: Tensor, image: Tensor, weight: float
) -> Tensor:
    """Return the squared error between the two images' features, for the perceptual loss."""
    # Multiply the gradient by `weight` in two steps of sqrt(weight), one at each end of the
    # network, to keep it in fp16's range. Also halve it, to match a [cost] layer's gradient.
    root = math.sqrt(weight)
    inputs = original, _scale_gradient(image, root)
    (wanted,), (got,) = (features.run_layers(x, [len(features.layers) - 2]) for x in inputs)
    error = (to_full_precision(got) - to_full_precision(wanted)).square().sum()
    return _scale_gradient(error, root / 2)


def _scale_gradient(x: Tensor, weight: float) -> Tensor:
    return straight_through(x, weight * x)


def _check_pair(generator: Network, discriminator: Network, image: Shape) -> None:
    section, batch = discriminator.net_section, discriminator.settings.batch
    if (shape := discriminator.shapes[INPUT]) != image:
        cause = f"takes {shape}, but {generator.net_section.path} makes {image}"
        raise section.make_error(cause, "width")
    if (both := 2 * generator.settings.batch) % batch:
        cause = f"batch={batch} must divide an iteration's {both} real and generated images"
        raise section.make_error(cause, "batch")
    if not isinstance(last := discriminator.layers[-1], LossLayer):
        raise last.section.make_error("a discriminator must end in a loss, such as [logistic]")
    for layer in discriminator.layers:
        if isinstance(layer, Softmax):
            cause = "all of a discriminator's outputs get one label: use [logistic]"
            raise layer.section.make_error(cause)
        if layer.common.stopbackward:
            cause = "stopbackward would keep the discriminator's gradient from the generator"
            raise layer.section.make_error(cause, "stopbackward")
