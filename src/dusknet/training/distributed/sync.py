"""Keeping the ranks alike: the gradient all-reduce, and the syncing of buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from dusknet.model.layers.weighted import Normalization
from dusknet.model.network import Network
from dusknet.training.distributed.group import ProcessGroup, Work
from dusknet.training.optimizer import Optimizer

if TYPE_CHECKING:
    from dusknet.training.trainer import Trainer

_MOST_BUCKETS = 6


class _Bucket(NamedTuple):
    first_layer: nn.Module
    gradients: Tensor
    filled: torch.cuda.Event | None


class GradientAllReduce:
    """Sends the flat gradient in buckets, from the last layers to the first.

    Autograd runs its nodes in the reverse of the order in which they were made. So once it comes to
    a layer's input, the gradients of that layer and of all later ones are complete. A shared weight
    lies with its first user.

    On a GPU the pass only records an event there, which a CUDA graph can do. The collectives stay
    outside the graph, so that one process may record a graph anew without the others.
    """

    def __init__(self, process_group: ProcessGroup, net: Network, optimizer: Optimizer) -> None:
        self._group, device = process_group, optimizer.gradients.device
        on_gpu = process_group.is_connected and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buckets = [
            _Bucket(layer, gradients, torch.cuda.Event(external=True) if on_gpu else None)
            for layer, gradients in (
                make_buckets(net, optimizer) if process_group.is_connected else ()
            )
        ]
        self._filled = 0
        self._underway: list[Work | None] = []
        self.last_pass = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around one forward and backward pass."""
        self._filled = 0
        with ExitStack() as hooks:
            for count, bucket in enumerate(self._buckets, 1):
                watch = partial(self._watch_input, count)
                hooks.enter_context(bucket.first_layer.register_forward_pre_hook(watch))
            yield
        self._fill(len(self._buckets))

    def finish(self) -> None:
        """After the last pass. What comes next on the device sees the sums."""
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                for bucket in self._buckets:
                    assert bucket.filled is not None
                    self._stream.wait_event(bucket.filled)
                    self._underway.append(self._group.start_all_reduce(bucket.gradients))
        for each in filter(None, self._underway):
            each.wait()
        self._underway.clear()

    def _watch_input(self, count: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].grad_fn is not None:
            inputs[0].register_hook(lambda _: self._fill(count))

    def _fill(self, count: int) -> None:
        for bucket in self._buckets[self._filled : count]:
            if bucket.filled is not None:
                bucket.filled.record()
            elif self.last_pass:
                self._underway.append(self._group.start_all_reduce(bucket.gradients))
        self._filled = max(self._filled, count)


def make_buckets(net: Network, optimizer: Optimizer) -> Iterator[tuple[nn.Module, Tensor]]:
    """Each takes half of what is left, so that the last, which nothing overlaps, is small."""
    end, buckets_left = len(optimizer.gradients), _MOST_BUCKETS
    for layer, start in reversed(optimizer.first_blocks(net).items()):
        if start == 0 or (buckets_left > 1 and 2 * start <= end):
            yield layer, optimizer.gradients[start:end]
            end, buckets_left = start, buckets_left - 1


class BufferSync:
    def __init__(self, trainer: "Trainer") -> None:
        self._group = trainer.process_group
        self._statistics = [
            tensor
            for net in (each.net for each in trainer.members)
            for layer in net.layers[len(net.frozen) :]
            for module in layer.modules()
            if isinstance(module, Normalization)
            for tensor in (module.mean, module.variance)
        ]
        self.streams = _state_of_all_streams(trainer)

    def sync_buffers(self) -> None:
        """Make the processes agree."""
        if not self._group.is_connected:
            return
        for part in self.streams:
            part.copy_(self._group.concatenate(part[self._group.shard.of(len(part))]))
        if self._statistics:
            means = self._group.mean(torch.cat(self._statistics))
            torch._foreach_copy_(self._statistics, means.split([*map(len, self._statistics)]))


def _state_of_all_streams(trainer: "Trainer") -> list[Tensor]:
    """The layers are left with views of this process's rows."""
    net, s = trainer.net, trainer.net.settings
    remembering = [layer for layer in net.recurrent if layer.remembers]
    if not remembering:
        return []
    with torch.no_grad():  # a pass makes the layers set up their state
        shape = s.batch // s.subdivisions, s.channels, s.height, s.width
        net.eval()(torch.zeros(shape, dtype=trainer.dtype, device=trainer.device))
    whole = [part.zero_() for layer in remembering for part in layer.memory]
    for layer in remembering:
        layer.memory = tuple(
            part[trainer.process_group.shard.of(len(part))] for part in layer.memory
        )
    return whole
