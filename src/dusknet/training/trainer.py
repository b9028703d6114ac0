"""One training iteration: forward and backward on each micro-batch, all-reduce, and update."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import functional_call

from dusknet.data.resize import as_tensor
from dusknet.data.rng import RngStream, reseed
from dusknet.devices import capture_graph, choose_dtype, compute_on
from dusknet.errors import DusknetError, add_location
from dusknet.kernels.backend import use_triton
from dusknet.kernels.cpu.openmp import SpinLimiter
from dusknet.log import log
from dusknet.model.layers.base import LossContext
from dusknet.model.network import Network
from dusknet.model.weights_io import list_stored_tensors
from dusknet.ops.master_weights import MasterWeights
from dusknet.training import microbatch
from dusknet.training.distributed.group import SINGLE_PROCESS, ProcessGroup
from dusknet.training.distributed.sync import GradientAllReduce
from dusknet.training.ema import MovingAverage
from dusknet.training.microbatch import retry_on_out_of_memory
from dusknet.training.optimizer import GradScaler, Optimizer
from dusknet.training.schedule import compute_learning_rate


class Teacher(Protocol):
    """Adds a distillation loss. `tasks/distillation.py` has the implementation."""

    student_layers: list[int]

    def predict(self, images: Tensor) -> list[Tensor]: ...
    def compute_loss(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], context: LossContext
    ) -> Tensor: ...


class Trainer:
    """Trains one network, a step at a time. The training loop and `dusknet.Trainer` drive it."""

    # This index goes into the seed, so that a GAN's two networks draw different random numbers.
    _network_index = 0

    def __init__(
        self,
        net: Network,
        *,
        precision: str | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        teacher: Teacher | None = None,
    ) -> None:
        net.check_trainable()
        if net.settings.teacher and not teacher:
            raise net.net_section.make_error("this kind of training takes no teacher", "teacher")
        self.net, self.process_group, self._teacher = net, process_group, teacher
        self.seed: int | None = None
        self.rate_factor = 1.0
        self.other_costs: dict[str, Tensor] = {}
        self._micro_batches = microbatch.count_micro_batches(net, process_group.size)
        self._shard_size = net.settings.batch // process_group.size
        self._optimizer = Optimizer(net)
        self.device = device = self._optimizer.weights.device
        self.dtype = choose_dtype(precision, device)
        self._master = _make_master_weights(net, self._optimizer, self.dtype)
        self._all_reduce = GradientAllReduce(process_group, net, self._optimizer, self._master)
        self._loss = _LossModule(net, self._compute_loss).bind(self._optimizer.leaves)
        # The scaler sees the sum of the batch's gradients, but `clip_norm` limits their mean.
        max_norm = net.settings.clip_norm * net.settings.batch
        self._scaler = GradScaler(device, self.dtype == torch.float16, max_norm)
        self._cost = torch.zeros((), device=device)
        self._seen = torch.zeros((), dtype=torch.long, device=device)
        self._accumulate = CudaGraphRunner(self._forward_and_backward, device)
        self._update = CudaGraphRunner(self._apply_gradients, device)
        self._spin_limiter = SpinLimiter() if device.type == "cpu" else None

    @property
    def iteration(self) -> int:
        """The number of iterations done, computed from the images that the network has seen."""
        return self.net.seen // self.net.settings.batch

    @property
    def rate(self) -> float:
        """The learning rate of the latest iteration."""
        return self.rate_factor * compute_learning_rate(self.net.settings, self.iteration)

    @property
    def micro_batch_size(self) -> int:
        return self._shard_size // self._micro_batches

    @property
    def skipped_in_a_row(self) -> Tensor:
        """The number of consecutive steps, up to now, skipped because of a non-finite gradient."""
        return self._scaler.skipped_in_a_row

    @property
    def members(self) -> list["Trainer"]:
        """The trainers of all the networks that one `step` trains."""
        return [self]

    @cached_property
    def moving_average(self) -> MovingAverage | None:
        """The weights' moving average. It is built on first use: `dusknet.Trainer` needs none."""
        settings = self.net.settings
        return MovingAverage(self.net) if settings.ema_decay or settings.ema_alpha else None

    def step(self, images: Tensor | ArrayLike, truth: Tensor | ArrayLike) -> Tensor:
        """Train on this rank's shard of the batch, and return the shard's cost per image."""
        net = self.net
        images, truth = self._prepare_batch(as_tensor(images), as_tensor(truth))
        if self._spin_limiter:
            self._spin_limiter.update()
        if not self._optimizer.holds_parameters():  # The caller has moved the network.
            net.to(self.device)
            self._optimizer.adopt_parameters()
            self.clear_graphs()  # CUDA graphs still point at the old batch-norm buffers.
        if not net.training:
            net.train()

        with compute_on(self.device), torch.enable_grad():
            retry_on_out_of_memory(lambda: self._run_micro_batches(images, truth), self._start_over)
            self._all_reduce.finish()  # From here on, the gradients are summed across processes.
            net.seen += net.settings.batch
            self._optimizer.rate.fill_(self.rate)
            retry_on_out_of_memory(self._update, self.subdivide)
            return self._cost / len(images)

    def update_moving_averages(self, origin: int) -> None:
        """Update each network's moving average.

        With `ema_decay`, averaging begins at `origin`, the run's first iteration. With `ema_alpha`,
        it begins after half of `max_batches`.
        """
        halfway = self.net.settings.max_batches // 2
        for member in self.members:
            if member.moving_average:
                skipped = origin - 1 if member.net.settings.ema_decay else halfway
                member.moving_average.update(self.iteration - skipped)

    def use_result_weights(self) -> AbstractContextManager[None]:
        """Give the network the weights to be scored, which with `ema_decay` are the average."""
        if self.net.settings.ema_decay and self.moving_average:
            return self.moving_average.swap_in()
        return nullcontext()

    def get_state(self) -> dict[str, list[Tensor]]:
        """Return views of the tensors that training changes, grouped as in the .state file."""
        state = {
            "weights": list_stored_tensors(self.net.layers, self.net.dialect),
            "moments": self._optimizer.split_moments(),
            "counters": [self._optimizer.steps_taken, self._scaler.state],
        }
        if self.moving_average:
            state["average"] = self.moving_average.tensors
        return state

    def subdivide(self) -> None:
        """Use smaller micro-batches from now on, because the GPU has run out of memory."""
        self.release_memory()
        section, group = self.net.net_section, self.process_group
        if microbatch.reads_sequences(self.net):  # Subdividing would change an RNN's sequences.
            raise section.make_error("the GPU is out of memory: lower batch or time_steps", "batch")
        if self.micro_batch_size == 1:
            cause = "the GPU is out of memory even for one image at a time: lower width and height"
            raise section.make_error(cause, "width")
        before = self._micro_batches
        self._micro_batches = microbatch.find_next_divisor(self._shard_size, before + 1)
        gpu = f"the GPU of process {group.shard.rank}" if group.is_connected else "the GPU"
        old, new = before * group.size, self._micro_batches * group.size
        cause = f"{gpu} is out of memory, so subdivisions={old} is raised to {new}"
        log.warning(add_location(cause, section.path), extra={"all_ranks": True})

    def release_memory(self) -> None:
        """Free the memory of every network's CUDA graphs. The next steps capture them again."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            for member in self.members:
                member.clear_graphs()
            gc.collect()
            torch.cuda.empty_cache()

    def clear_graphs(self) -> None:
        self._accumulate.clear()

    def _prepare_batch(self, images: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        self.net.check_input(images)
        batch = self._shard_size
        if len(images) != batch or truth.shape[:1] != (batch,):
            given = f"{len(images)} images and truth of shape {tuple(truth.shape)}"
            raise DusknetError(f"a step takes the cfg's batch of {batch}, but got {given}")
        for head in self.net.heads.values():
            head.check_truth(truth)
        images = images.to(self.device, self.dtype, memory_format=torch.channels_last)
        return images, truth.to(self.device, torch.float32)

    def _compute_loss(
        self, images: Tensor, truth: Tensor, seen: Tensor, *targets: Tensor
    ) -> Tensor:
        if not (teacher := self._teacher):
            return self.net.loss(images, truth, seen)
        cost, outputs = self.net.compute_loss_and_outputs(
            images, truth, seen, teacher.student_layers
        )
        assert cost is not None  # A student has a detection head or a softmax.
        context = LossContext((images.shape[2], images.shape[3]), seen)
        return cost + len(images) * teacher.compute_loss(outputs, targets, context)

    def _run_micro_batches(self, images: Tensor, truth: Tensor) -> None:
        self._cost.zero_()
        self._master.update_casts()
        variant = self.net.count_layers_without_gradient(), self.net.trains_real_weights
        size = self.micro_batch_size
        # Derive the seed and `seen` from a micro-batch's position in the whole batch, so that they
        # do not depend on which rank runs it.
        first = self.net.seen + self.process_group.shard.get_slice(self.net.settings.batch).start
        for start in range(0, len(images), size):
            if self.seed is not None:
                reseed(self.device, self.seed, RngStream.LAYERS, self._network_index, first + start)
            end = start + size
            self._seen.fill_(first + end)
            self._all_reduce.is_last_micro_batch = end == len(images)
            targets = self._teacher.predict(images[start:end]) if self._teacher else []
            self._accumulate(images[start:end], truth[start:end], *targets, variant=variant)

    def _start_over(self) -> None:
        self.subdivide()
        self._optimizer.gradients.zero_()

    def _forward_and_backward(self, images: Tensor, truth: Tensor, *targets: Tensor) -> None:
        with self._all_reduce.track_backward(), self._master.activate():
            cost = self._loss(images, truth, self._seen, *targets)
            if cost.requires_grad:  # `stopbackward` can leave no layer that needs a gradient.
                # Passing the scale to `backward` would import SymPy, which takes half a second.
                (cost * self._scaler.loss_scale).backward()
        self._cost += cost.detach()

    def _apply_gradients(self) -> None:
        scale = self._scaler.compute_scale(self._optimizer.gradients)
        self._optimizer.step(scale / self.net.settings.batch)


def _make_master_weights(net: Network, optimizer: Optimizer, dtype: torch.dtype) -> MasterWeights:
    """Hand the parameters of the float convolutions to a `MasterWeights`, if Triton is in use."""
    # If layers share a parameter, one of them might add to its gradient on the main stream.
    uses = Counter(parameter for layer in net.layers for parameter in layer.parameters())
    leaves = [
        optimizer.leaves[parameter]
        for layer in net.convolutions.values()
        if not layer.binary_weights
        if all(each in optimizer.leaves and uses[each] == 1 for each in layer.parameters())
        for parameter in layer.parameters()
    ]
    wanted = leaves if use_triton(optimizer.weights.device) else []
    return MasterWeights(optimizer.weights, dtype, wanted)


class CudaGraphRunner:
    """Runs a function as a CUDA graph, capturing one graph for each set of input shapes.

    The first call runs eagerly, so that the libraries finish their one-time setup before a capture.
    The function must return nothing, as graphs in a shared memory pool overwrite any results.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.clear()

    def clear(self) -> None:
        """Drop the graphs. Their memory pool is freed with them, so create a new one."""
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None
        self._warm = False
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor, variant: Hashable = None) -> None:
        """Run the function. Each `variant`, such as a set of frozen layers, gets its own graph."""
        if self._stream is None or not self._warm:
            self._function(*inputs)
            self._warm = True
            return
        key = variant, *(tensor.shape for tensor in inputs)
        if key not in self.graphs:
            static = [torch.empty_like(x) for x in inputs]
            graph, _ = capture_graph(lambda: self._function(*static), self._pool, self._stream)
            self.graphs[key] = graph, static
        graph, static = self.graphs[key]
        for static_input, tensor in zip(static, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()


class _LossModule(nn.Module):
    """A module whose `forward` is the loss, because `functional_call` can only call `forward`."""

    def __init__(self, net: Network, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.forward = net, compute_loss

    def bind(self, leaves: dict[nn.Parameter, Tensor]) -> Callable[..., Tensor]:
        """Return a function that computes the loss with `leaves` instead of the parameters."""
        # A shared module must appear only once, or `functional_call` would not restore it.
        by_name = {
            name: leaves[parameter]
            for prefix, module in self.named_modules()
            for name, parameter in module.named_parameters(prefix, recurse=False)
            if parameter in leaves
        }
        return lambda *inputs: functional_call(self, by_name, inputs, tie_weights=False)
