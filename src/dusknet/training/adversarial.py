"""One iteration of a generator and of the discriminator that judges it."""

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
    """What pulls at the generated image, and how the discriminator learns."""

    real: float = 1.0
    fake: float = 0.0
    adversarial_weight: float = 1.0
    own_loss: bool = False
    """The generator's loss layers compare with the real images."""
    features: Network | None = None
    """The image is held to its input's features in this network's last layer but one."""
    feature_weight: float = 1.0
    shuffles: bool = True
    """Otherwise the discriminator sees the real images, and then the generated ones."""


def find_image_layer(generator: Network) -> int:
    for index in range(len(generator.layers)):
        if generator.shapes[index].channels == 3:
            return index
    cause = "is not a generator: none of its layers has three output channels"
    raise DusknetError(cause, generator.net_section.path)


class AdversarialTrainer(Trainer):
    """`step` takes the generator's inputs and as many real images."""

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
        self._judge = _Follower(discriminator, self, precision)
        # Its trainer has aliases of its own, so the generator's pass leaves it no gradient.
        discriminator.requires_grad_(False).train()
        if rule.features is not None:
            rule.features.requires_grad_(False).eval()
        self._verdicts = math.prod(discriminator.shapes[len(discriminator.layers) - 1])
        shape = self._own_images, *generator.shapes[self._image_layer]
        self._generated = torch.zeros(shape, dtype=self.dtype, device=self.device)

    def step(self, images: Tensor, truth: Tensor) -> Tensor:  # type: ignore[override]
        cost = super().step(images, truth)
        real, generated = map(
            self.process_group.concatenate, (truth.to(self._generated), self._generated)
        )
        both, costs = torch.cat([real, generated]), []
        if self._seed is not None:
            reseed(self.device, self._seed, RngStream.SHUFFLE, self.iteration)
        choose = torch.randperm if self._rule.shuffles else torch.arange
        for batch in choose(len(both), device=self.device).split(self._judge.net.settings.batch):
            rows = batch[self.process_group.shard.of(len(batch))]
            labels = torch.where(rows < len(real), self._rule.real, self._rule.fake)
            costs.append(self._judge.step(both[rows], labels[:, None].expand(-1, self._verdicts)))
        self.other_costs = {"discriminator": torch.stack(costs).mean()}
        return cost

    @property
    def skipped_in_a_row(self) -> Tensor:
        return super().skipped_in_a_row.maximum(self._judge.skipped_in_a_row)

    @property
    def members(self) -> list[Trainer]:
        return [self, self._judge]

    def _objective(self, images: Tensor, truth: Tensor, seen: Tensor) -> Tensor:
        rule = self._rule
        cost, image = self.net.loss_and_output(
            images, truth if rule.own_loss else None, seen, self._image_layer
        )
        # A queue, so that every subdivision can replay the same graph.
        self._generated.copy_(torch.cat([self._generated[len(image) :], image.detach()]))
        if rule.features is not None:
            cost = _feature_error(rule.features, images, image, rule.feature_weight)
        wished = truth.new_full((len(image), self._verdicts), rule.real)
        unreal = self._judge.net.loss(_weighted(image, rule.adversarial_weight), wished, seen)
        return unreal if cost is None else straight_through(cost, cost + unreal)


class _Follower(Trainer):
    """Its schedule runs by the leader's iterations, however many steps it takes in each."""

    _role = 1

    def __init__(self, net: Network, leader: Trainer, precision: str | None) -> None:
        super().__init__(net, precision=precision, process_group=leader.process_group)
        self._leader = leader
        self._schedule = replace(net.settings, max_batches=leader.net.settings.max_batches)

    @property
    def rate(self) -> float:
        return self._rate_factor * compute_learning_rate(self._schedule, self._leader.iteration)

    def subdivide(self) -> None:
        """The two share the memory, so whichever takes more images at a time gives way."""
        leader = self._leader
        if leader._own_images // leader._passes >= self._own_images // self._passes:
            leader.subdivide()
        else:
            super().subdivide()


def _feature_error(features: Network, original: Tensor, image: Tensor, weight: float) -> Tensor:
    """The squared error. Its gradient is that of Darknet's [cost], half the true one, weighted."""
    root = math.sqrt(weight)  # one at each end keeps the gradient between them in fp16's range
    inputs = original, _weighted(image, root)
    (wanted,), (got,) = (features.walk(x, [len(features.layers) - 2]) for x in inputs)
    return _weighted((to_full_precision(got) - to_full_precision(wanted)).square().sum(), root / 2)


def _weighted(x: Tensor, weight: float) -> Tensor:
    """`x`, with its gradient multiplied."""
    return straight_through(x, weight * x)


def _check_pair(generator: Network, discriminator: Network, image: Shape) -> None:
    section, batch = discriminator.net_section, discriminator.settings.batch
    if discriminator.shapes[INPUT] != image:
        cause = (
            f"takes {discriminator.shapes[INPUT]}, but {generator.net_section.path} makes {image}"
        )
        raise section.error(cause, "width")
    if (both := 2 * generator.settings.batch) % batch:
        cause = f"batch={batch} must divide an iteration's {both} real and generated images"
        raise section.error(cause, "batch")
    if not isinstance(last := discriminator.layers[-1], LossLayer):
        raise last.section.error("a discriminator must end in a loss, such as [logistic]")
    for layer in discriminator.layers:
        if isinstance(layer, Softmax):
            raise layer.section.error(
                "all of a discriminator's outputs get one label: use [logistic]"
            )
        if layer.common.stopbackward:
            cause = "stopbackward would keep the discriminator's gradient from the generator"
            raise layer.section.error(cause, "stopbackward")
