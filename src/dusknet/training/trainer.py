"""One iteration of training."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import functional_call

from dusknet.devices import choose_dtype, computing_on
from dusknet.errors import DusknetError
from dusknet.network import Network
from dusknet.training.guard import GradientGuard
from dusknet.training.optimizer import Optimizer
from dusknet.training.replay import Replayer
from dusknet.training.schedule import learning_rate


class Trainer:
    """Trains a network by its cfg's recipe, on the device that the network is on.

    Weights, batch-norm statistics and losses are fp32. `precision` is that of the activations:
    "fp16" by default on a GPU and "fp32" on a CPU.
    """

    def __init__(self, net: Network, *, precision: str | None = None) -> None:
        self.net = net
        self._optimizer = Optimizer(net)
        self.device = device = self._optimizer.weights.device
        self.dtype = choose_dtype(precision, device)
        self._loss = _Loss(net, self._objective).using(self._optimizer.leaves)
        self._guard = GradientGuard(device, scales_loss=self.dtype == torch.float16)
        self._cost = torch.zeros((), device=device)
        self._seen = torch.zeros((), dtype=torch.long, device=device)
        self._accumulate = Replayer(self._forward_and_backward, device)
        self._update = Replayer(self._apply_gradients, device)
        self.other_costs: dict[str, Tensor] = {}

    @property
    def iteration(self) -> int:
        """How many iterations are done, going by the images that the network has seen."""
        return self.net.seen // self.net.settings.batch

    @property
    def rate(self) -> float:
        """The learning rate of the latest iteration."""
        return learning_rate(self.net.settings, self.iteration)

    def step(self, images: Tensor | ArrayLike, truth: Tensor | ArrayLike) -> Tensor:
        """Train on the cfg's `batch` of images, subdivision by subdivision, and update once.

        `images` is (N, C, H, W) from 0 to 1. A detector's `truth` is (N, boxes, 5): centre x,
        centre y, width and height as fractions of the image, and class; a row whose x is 0 ends
        an image's list. Other networks' truth has the shape of their output.

        Returns the cost per image, on the device. Nothing waits for it until it is read.
        """
        net, settings = self.net, self.net.settings
        images, truth = self._accept(torch.as_tensor(images), torch.as_tensor(truth))
        if not self._optimizer.holds_parameters():  # nor, then, may the graphs hold the statistics
            net.to(self.device)
            self._optimizer.adopt_parameters()
            self._accumulate = Replayer(self._forward_and_backward, self.device)
        if not net.training:
            net.train()

        with computing_on(self.device), torch.enable_grad():
            self._cost.zero_()
            held = net.layers_without_gradient()
            size = settings.batch // settings.subdivisions
            for part in zip(images.split(size), truth.split(size), strict=True):
                self._seen.fill_(net.seen + size)
                self._accumulate(*part, variant=held)
                net.seen += size
            self._optimizer.rate.fill_(self.rate)
            self._update()
            return self._cost / settings.batch

    @property
    def skipped_in_a_row(self) -> Tensor:
        """How many of the latest steps were skipped because their gradient was not finite."""
        return self._guard.skipped_in_a_row

    def _accept(self, images: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        self.net.check_input(images)
        batch = self.net.settings.batch
        if len(images) != batch or truth.shape[:1] != (batch,):
            given = f"{len(images)} images and truth of shape {tuple(truth.shape)}"
            raise DusknetError(f"a step takes the cfg's batch of {batch}, but got {given}")
        for head in self.net.heads.values():
            head.check_truth(truth)
        images = images.to(self.device, self.dtype, memory_format=torch.channels_last)
        return images, truth.to(self.device, torch.float32)

    def _objective(self, images: Tensor, truth: Tensor, seen: Tensor) -> Tensor:
        return self.net.loss(images, truth, seen)

    def _forward_and_backward(self, images: Tensor, truth: Tensor) -> None:
        cost = self._loss(images, truth, self._seen)
        if cost.requires_grad:  # stopbackward may hold every layer
            cost.backward(self._guard.loss_scale)
        self._cost += cost.detach()

    def _apply_gradients(self) -> None:
        scale = self._guard.gradient_scale(self._optimizer.gradients)
        self._optimizer.step(scale / self.net.settings.batch)


class _Loss(nn.Module):
    """A function of the network as a `forward`, which is all that `functional_call` can call."""

    def __init__(self, net: Network, objective: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.forward = net, objective

    def using(self, stand_ins: dict[nn.Parameter, Tensor]) -> Callable[..., Tensor]:
        # Each module once: functional_call would not restore a shared one that it met twice.
        by_name = {
            name: stand_ins[parameter]
            for prefix, module in self.named_modules()
            for name, parameter in module.named_parameters(prefix, recurse=False)
            if parameter in stand_ins
        }
        return lambda *inputs: functional_call(self, by_name, inputs, tie_weights=False)
