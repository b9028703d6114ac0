"""One iteration of training."""

import gc
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import functional_call

from dusknet.data.resize import as_tensor
from dusknet.data.rng import RngStream, reseed
from dusknet.devices import choose_dtype, compute_on
from dusknet.errors import DusknetError, add_location
from dusknet.kernels.cpu.openmp import SpinLimiter
from dusknet.log import log
from dusknet.model.network import Network
from dusknet.training.cuda_graph import CudaGraphRunner
from dusknet.training.distributed.group import SINGLE_PROCESS, ProcessGroup
from dusknet.training.distributed.sync import GradientAllReduce
from dusknet.training.grad_scaler import GradScaler
from dusknet.training.microbatch import (
    count_micro_batches,
    find_next_divisor,
    reads_sequences,
    retry_on_out_of_memory,
)
from dusknet.training.optimizer import Optimizer
from dusknet.training.schedule import compute_learning_rate


class Trainer:
    """What `dusknet.Trainer` shows a part of, and the loop drives."""

    _role = 0  # keeps apart the random numbers of networks that train together

    def __init__(
        self,
        net: Network,
        *,
        precision: str | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        net.check_trainable()
        self.net, self.process_group = net, process_group
        self._passes = count_micro_batches(net, process_group.size)
        self._own_images = net.settings.batch // process_group.size
        self._seed: int | None = None
        self._rate_factor = 1.0
        self._optimizer = Optimizer(net)
        self._exchange = GradientAllReduce(process_group, net, self._optimizer)
        self.device = device = self._optimizer.weights.device
        self.dtype = choose_dtype(precision, device)
        self._loss = _Loss(net, self._objective).using(self._optimizer.leaves)
        self._guard = GradScaler(device, scales_loss=self.dtype == torch.float16)
        self._cost = torch.zeros((), device=device)
        self._seen = torch.zeros((), dtype=torch.long, device=device)
        self._accumulate = CudaGraphRunner(self._forward_and_backward, device)
        self._update = CudaGraphRunner(self._apply_gradients, device)
        self._spin_limiter = SpinLimiter() if device.type == "cpu" else None
        self.other_costs: dict[str, Tensor] = {}

    @property
    def iteration(self) -> int:
        """How many iterations are done, going by the images that the network has seen."""
        return self.net.seen // self.net.settings.batch

    @property
    def rate(self) -> float:
        """The learning rate of the latest iteration."""
        return self._rate_factor * compute_learning_rate(self.net.settings, self.iteration)

    def step(self, images: Tensor | ArrayLike, truth: Tensor | ArrayLike) -> Tensor:
        """Takes this process's share of the batch, and returns its cost per image."""
        net = self.net
        images, truth = self._accept(as_tensor(images), as_tensor(truth))
        if self._spin_limiter:
            self._spin_limiter.update()
        if not self._optimizer.holds_parameters():  # nor, then, may the graphs hold the statistics
            net.to(self.device)
            self._optimizer.adopt_parameters()
            self._accumulate.forget()
        if not net.training:
            net.train()

        with compute_on(self.device), torch.enable_grad():
            retry_on_out_of_memory(lambda: self._run_passes(images, truth), self._begin_again)
            self._exchange.finish()
            net.seen += net.settings.batch
            self._optimizer.rate.fill_(self.rate)
            retry_on_out_of_memory(self._update, self.subdivide)
            return self._cost / len(images)

    @property
    def skipped_in_a_row(self) -> Tensor:
        """How many of the latest steps were skipped because their gradient was not finite."""
        return self._guard.skipped_in_a_row

    @property
    def members(self) -> list["Trainer"]:
        """One for each network that a step trains."""
        return [self]

    def state(self) -> dict[str, list[Tensor]]:
        """Views of what a step changes, apart from the network."""
        counters = [self._optimizer.steps_taken, self._guard.state]
        return {"moments": self._optimizer.moments_by_parameter(), "counters": counters}

    def steer(self, seed: int, rate_factor: float) -> None:
        for each in self.members:
            each._seed, each._rate_factor = seed, rate_factor

    def subdivide(self) -> None:
        """Take fewer images at a time from now on, for want of memory."""
        self.release_memory()
        net, before = self.net, self._passes * self.process_group.size
        if reads_sequences(net):  # where more subdivisions would mean other batches
            raise net.net_section.error(
                "the GPU is out of memory: lower batch or time_steps", "batch"
            )
        if self._passes == self._own_images:
            cause = "the GPU is out of memory even for one image at a time: lower width and height"
            raise net.net_section.error(cause, "width")
        self._passes = find_next_divisor(self._own_images, self._passes + 1)
        who = f" of process {self.process_group.shard.rank}" * self.process_group.is_connected
        raised = f"subdivisions={before} is raised to {self._passes * self.process_group.size}"
        cause = f"the GPU{who} is out of memory, so {raised}"
        log.warning(add_location(cause, net.net_section.path), extra={"of_this_process": True})

    def release_memory(self) -> None:
        """The next steps record their graphs anew."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            for each in self.members:
                each._accumulate.forget()
            gc.collect()
            torch.cuda.empty_cache()

    def _accept(self, images: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        self.net.check_input(images)
        batch = self._own_images
        if len(images) != batch or truth.shape[:1] != (batch,):
            given = f"{len(images)} images and truth of shape {tuple(truth.shape)}"
            raise DusknetError(f"a step takes the cfg's batch of {batch}, but got {given}")
        for head in self.net.heads.values():
            head.check_truth(truth)
        images = images.to(self.device, self.dtype, memory_format=torch.channels_last)
        return images, truth.to(self.device, torch.float32)

    def _objective(self, images: Tensor, truth: Tensor, seen: Tensor) -> Tensor:
        return self.net.loss(images, truth, seen)

    def _run_passes(self, images: Tensor, truth: Tensor) -> None:
        """A pass is the same whichever process runs it: it goes by its place in the whole batch."""
        self._cost.zero_()
        held, size = self.net.layers_without_gradient(), len(images) // self._passes
        first = self.net.seen + self.process_group.shard.of(self.net.settings.batch).start
        for start in range(0, len(images), size):
            if self._seed is not None:
                reseed(self.device, self._seed, RngStream.LAYERS, self._role, first + start)
            self._seen.fill_(first + start + size)
            self._exchange.last_pass = start + size == len(images)
            self._accumulate(
                images[start : start + size], truth[start : start + size], variant=held
            )

    def _begin_again(self) -> None:
        self.subdivide()
        self._optimizer.gradients.zero_()

    def _forward_and_backward(self, images: Tensor, truth: Tensor) -> None:
        with self._exchange.following():
            cost = self._loss(images, truth, self._seen)
            if cost.requires_grad:  # stopbackward may hold every layer
                cost.backward(self._guard.loss_scale)
        self._cost += cost.detach()

    def _apply_gradients(self) -> None:
        scale = self._guard.compute_scale(self._optimizer.gradients)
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
