"""Running a network's independent branches side by side, as parallel paths of its CUDA graph.

With a small batch, most kernels are too short or have too few blocks to keep a GPU busy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.inference.lowering import Step, Values

_MAX_PIXELS = 1 << 20  # The kernels of a batch with more input pixels fill the GPU one by one.
_MAX_NODES = 1000  # Finding the dependencies takes quadratic time.
_STREAMS = 4


def should_overlap(graph: Graph, images: Tensor) -> bool:
    is_small = images[:, 0].numel() <= _MAX_PIXELS and len(graph.nodes) <= _MAX_NODES
    return images.is_cuda and is_small


def find_ancestors(graph: Graph) -> dict[Node, set[Node]]:
    """Return the nodes that each node depends on. Any other node may run at the same time."""
    ancestors: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        ancestors[node] = set(inputs).union(*(ancestors[x] for x in inputs))
    return ancestors


class _Region(NamedTuple):
    """The memory of a channels-last buffer, or of a slice of its channels."""

    storage: int
    pixel_stride: int
    channels: range

    def overlaps(self, other: "_Region") -> bool:
        ours, theirs = self.channels, other.channels
        interleaved = ours.stop <= theirs.start or theirs.stop <= ours.start
        same_layout = self.pixel_stride == other.pixel_stride
        return self.storage == other.storage and not (same_layout and interleaved)


class _Launched(NamedTuple):
    reads: list[_Region]
    writes: list[_Region]
    stream: torch.cuda.Stream
    finished: torch.cuda.Event
    follows: set[int]  # The indices of all launches that are certain to finish before this one.


class BranchStreams:
    """Launches each step on one of several streams, after the steps whose memory it touches.

    Hazards are found from the buffers and not from the graph, because buffers are reused.
    """

    def __init__(self) -> None:
        self._main = torch.cuda.current_stream()
        # PyTorch hands out streams from a small pool for each priority. Other threads may be using
        # those of the default priority, and their work must not be captured.
        others = (torch.cuda.Stream(priority=-1) for _ in range(_STREAMS - 1))
        self._streams = [self._main, *others]
        self._launched: list[_Launched] = []
        self._forked: torch.cuda.Event | None = None

    def run_step(self, step: Step, values: Values) -> object:
        if step.result is None:  # PyTorch runs the step, and may touch any memory.
            self.join()
        if step.launch is None:
            return step.run(values)
        reads = list(_find_regions([values[node] for node in step.node.all_input_nodes]))
        writes = list(_find_regions(step.result))
        hazards = [
            index
            for index, other in enumerate(self._launched)
            if _any_overlap(writes, other.reads + other.writes) or _any_overlap(reads, other.writes)
        ]
        implied = set[int]().union(*(self._launched[index].follows for index in hazards))
        follows = implied.union(hazards)
        stream = self._choose_stream(follows)
        self._forked = self._forked or self._main.record_event()
        if not hazards:
            stream.wait_event(self._forked)
        for index in hazards:
            if index not in implied and self._launched[index].stream != stream:
                stream.wait_event(self._launched[index].finished)
        with torch.cuda.stream(stream):
            result = step.run(values)
        self._launched.append(_Launched(reads, writes, stream, stream.record_event(), follows))
        return result

    def join(self) -> None:
        """Make the main stream wait for all steps so far."""
        for stream in {launched.stream for launched in self._launched} - {self._main}:
            self._main.wait_stream(stream)
        self._launched, self._forked = [], None

    def _choose_stream(self, follows: set[int]) -> torch.cuda.Stream:
        """Prefer a stream whose last launch is in `follows`, or else the least recently used."""
        last = {launched.stream: index for index, launched in enumerate(self._launched)}
        if continued := follows.intersection(last.values()):
            return self._launched[max(continued)].stream
        return min(self._streams, key=lambda stream: last.get(stream, -1))


def _find_regions(value: object) -> Iterator[_Region]:
    if isinstance(value, Tensor):
        first = int(value.storage_offset()) % value.stride(3)
        channels = range(first, first + value.shape[1])
        yield _Region(value.untyped_storage().data_ptr(), value.stride(3), channels)
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _find_regions(part)


def _any_overlap(some: list[_Region], others: list[_Region]) -> bool:
    return any(one.overlaps(other) for one in some for other in others)
