"""Copies on the host of everything that training changes, taken without stopping the device."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dusknet.formats.state import Arrays
from dusknet.layers.weighted import Normalization
from dusknet.training.averaging import MovingAverage
from dusknet.training.team import Team
from dusknet.training.trainer import Trainer
from dusknet.training.transfer import HostCopy
from dusknet.weights_io import stored


@dataclass(frozen=True)
class Snapshot:
    seen: list[int]
    """By each network."""
    arrays: Future[Arrays]
    _total: HostCopy

    def is_finite(self) -> bool:
        """Waits for the step that it was taken after, and for nothing later."""
        return bool(self._total.wait().isfinite())


class Snapshots:
    """Arrays are named `0.weights`, `1.moments` and so on, by their network."""

    def __init__(self, trainer: Trainer, averages: dict[int, MovingAverage]) -> None:
        self._trainers, self._team, device = trainer.members, trainer.team, trainer.device
        self._streams = _Streams(trainer)
        self._live: dict[str, list[Tensor]] = {}
        for number, each in enumerate(self._trainers):
            state = {"weights": stored(each.net.layers, each.net.dialect), **each.state()}
            state["average"] = averages[number].tensors if number in averages else []
            self._live |= {
                f"{number}.{name}": tensors for name, tensors in state.items() if tensors
            }
        if self._streams.whole:
            self._live["0.streams"] = self._streams.whole
        self._sizes = {name: sum(map(Tensor.numel, each)) for name, each in self._live.items()}
        self._tensors = [tensor for tensors in self._live.values() for tensor in tensors]
        # Taken now, so that running out of memory at the first step accounts for it.
        self._staging = torch.empty(sum(self._sizes.values()), device=device)
        self._slots = [*_shaped_like(self._tensors, self._staging)]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copier = ThreadPoolExecutor(1, "dusknet-copier")

    @property
    def nbytes(self) -> int:
        return self._staging.nbytes

    def reconcile(self) -> None:
        """Make the processes agree on what each has learnt from its own share alone."""
        if self._team.connected:
            self._streams.gather()
            for each in self._trainers:
                _average_statistics(each, self._team)

    def take(self) -> Snapshot:
        if self._stream is not None:  # the last snapshot may still be on its way
            torch.cuda.current_stream(self._staging.device).wait_stream(self._stream)
        for slot, tensor in zip(self._slots, self._tensors, strict=True):
            slot.copy_(tensor)
        total, arriving = HostCopy(self._staging.sum()), HostCopy(self._staging, self._stream)
        seen = [each.net.seen for each in self._trainers]
        return Snapshot(seen, self._copier.submit(self._unpinned, arriving), total)

    def restore(self, seen: list[int], arrays: Arrays) -> None:
        """In place, because CUDA graphs hold the addresses."""
        for trainer, count in zip(self._trainers, seen, strict=True):
            trainer.net.seen = count
        for name, tensors in self._live.items():
            parts = _shaped_like(tensors, torch.from_numpy(arrays[name]))
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part)

    def close(self) -> None:
        self._copier.shutdown()

    def _unpinned(self, arriving: HostCopy) -> Arrays:
        """Pinning memory stalls the GPU, so the one pinned block goes back to be used again."""
        values = arriving.wait().numpy()
        parts = np.split(
            values.copy() if self._stream else values, [*accumulate(self._sizes.values())]
        )
        return dict(zip(self._sizes, parts, strict=False))


class _Streams:
    """The recurrent state of all processes' streams. The layers work on this process's rows."""

    def __init__(self, trainer: Trainer) -> None:
        self._team, self.whole = trainer.team, list[Tensor]()
        net, s = trainer.net, trainer.net.settings
        remembering = [layer for layer in net.recurrent if layer.remembers]
        if not remembering:
            return
        streams = s.batch // (s.subdivisions * s.time_steps)
        with torch.no_grad():  # a pass makes the layers set up their state
            shape = streams * s.time_steps, s.channels, s.height, s.width
            net.eval()(torch.zeros(shape, dtype=trainer.dtype, device=trainer.device))
        self._own = self._team.share.of(streams)
        for layer in remembering:
            parts = [part.zero_() for part in layer._memory]
            layer._memory = tuple(part[self._own] for part in parts)
            self.whole += parts

    def gather(self) -> None:
        for part in self.whole:
            part.copy_(self._team.concatenate(part[self._own]))


def _average_statistics(trainer: Trainer, team: Team) -> None:
    statistics = [
        tensor
        for layer in trainer.net.layers[len(trainer.net.frozen) :]
        for module in layer.modules()
        if isinstance(module, Normalization)
        for tensor in (module.mean, module.variance)
    ]
    if statistics:
        means = _shaped_like(statistics, team.mean(torch.cat(statistics)))
        torch._foreach_copy_(statistics, list(means))


def _shaped_like(tensors: Sequence[Tensor], flat: Tensor) -> Iterator[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return (part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True))
