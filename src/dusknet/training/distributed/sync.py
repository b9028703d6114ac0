"""Keeping the ranks in sync: their gradients, batch-norm statistics and RNN hidden states."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from dusknet.model.layers.weighted import Normalization
from dusknet.model.network import Network
from dusknet.ops.master_weights import MasterWeights
from dusknet.training.distributed.group import ProcessGroup, Work
from dusknet.training.optimizer import Optimizer

if TYPE_CHECKING:
    from dusknet.training.trainer import Trainer

_MAX_BUCKETS = 6


class _Bucket(NamedTuple):
    first_layer: nn.Module
    gradients: Tensor
    ready: torch.cuda.Event | None


class GradientAllReduce:
    """Sums the gradients across processes, a bucket of layers at a time, during the backward pass.

    Autograd runs its nodes in reverse order of creation. So once it reaches a layer's input, the
    gradients of that layer and of all later ones are complete. A shared weight is in the bucket of
    the first layer that uses it.

    On a GPU, completing a bucket only records an event, which a CUDA graph can capture. `finish`
    starts the all-reduces outside the graph, so one rank can recapture without the other ranks.
    """

    def __init__(
        self, group: ProcessGroup, net: Network, optimizer: Optimizer, master: MasterWeights
    ) -> None:
        self._group, self._master, device = group, master, optimizer.gradients.device
        on_gpu = group.is_connected and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buckets = [
            _Bucket(layer, gradients, torch.cuda.Event(external=True) if on_gpu else None)
            for layer, gradients in (make_buckets(net, optimizer) if group.is_connected else ())
        ]
        self._ready_count = 0
        self._pending: list[Work | None] = []
        self.is_last_micro_batch = False

    @contextmanager
    def track_backward(self) -> Iterator[None]:
        """During the enclosed forward and backward pass, mark each completed bucket as ready."""
        self._ready_count = 0
        with ExitStack() as hooks:
            for count, bucket in enumerate(self._buckets, 1):
                hook = partial(self._hook_input, count)
                hooks.enter_context(bucket.first_layer.register_forward_pre_hook(hook))
            yield
        self._mark_ready(len(self._buckets))

    def finish(self) -> None:
        """Complete the all-reduce after the last micro-batch, so that the update sees the sums."""
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                for bucket in self._buckets:
                    assert bucket.ready is not None
                    self._stream.wait_event(bucket.ready)
                    self._pending.append(self._group.start_all_reduce(bucket.gradients))
        for work in filter(None, self._pending):
            work.wait()
        self._pending.clear()

    def _hook_input(self, count: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].grad_fn is not None:
            inputs[0].register_hook(lambda _: self._mark_ready(count))

    def _mark_ready(self, count: int) -> None:
        self._master.wait()
        for bucket in self._buckets[self._ready_count : count]:
            if bucket.ready is not None:
                bucket.ready.record()
            elif self.is_last_micro_batch:
                self._pending.append(self._group.start_all_reduce(bucket.gradients))
        self._ready_count = max(self._ready_count, count)


def make_buckets(net: Network, optimizer: Optimizer) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each bucket's first layer and gradients, starting from the end of the network.

    The last bucket's all-reduce cannot overlap with the backward pass. To keep that bucket small,
    every bucket takes at least half of the remaining gradients.
    """
    end, buckets_left = len(optimizer.gradients), _MAX_BUCKETS
    for layer, start in reversed(optimizer.find_first_blocks(net).items()):
        if start == 0 or (buckets_left > 1 and 2 * start <= end):
            yield layer, optimizer.gradients[start:end]
            end, buckets_left = start, buckets_left - 1


class BufferSync:
    def __init__(self, trainer: "Trainer") -> None:
        self._group = trainer.process_group
        self._statistics = [each for member in trainer.members for each in _list_statistics(member)]
        self.hidden_states = _shard_hidden_states(trainer)

    def sync(self) -> None:
        """Gather the RNN hidden states of all ranks, and average their batch-norm statistics."""
        if not self._group.is_connected:
            return
        for state in self.hidden_states:
            state.copy_(self._group.concatenate(state[self._group.shard.get_slice(len(state))]))
        if self._statistics:
            means = self._group.mean(torch.cat(self._statistics))
            torch._foreach_copy_(self._statistics, means.split([*map(len, self._statistics)]))


def _list_statistics(trainer: "Trainer") -> list[Tensor]:
    """Return batch norm's running statistics and, with `ema_decay`, their moving averages."""
    net = trainer.net
    statistics = [
        tensor
        for layer in net.layers[len(net.frozen) :]
        for module in layer.modules()
        if isinstance(module, Normalization)
        for tensor in (module.mean, module.variance)
    ]
    if net.settings.ema_decay and trainer.moving_average:
        statistics += trainer.moving_average.find_averages(statistics)
    return statistics


def _shard_hidden_states(trainer: "Trainer") -> list[Tensor]:
    """Return the RNN hidden states of all ranks. Each layer keeps a view of this rank's rows."""
    net, s, shard = trainer.net, trainer.net.settings, trainer.process_group.shard
    stateful = [layer for layer in net.recurrent if layer.stateful]
    if not stateful:
        return []
    with torch.no_grad():  # A forward pass makes the layers allocate their hidden states.
        shape = s.batch // s.subdivisions, s.channels, s.height, s.width
        net.eval()(torch.zeros(shape, dtype=trainer.dtype, device=trainer.device))
    states = [state.zero_() for layer in stateful for state in layer.state]
    for layer in stateful:
        layer.state = tuple(state[shard.get_slice(len(state))] for state in layer.state)
    return states
