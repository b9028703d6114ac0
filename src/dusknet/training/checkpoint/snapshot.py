"""Copies on the host of everything that training changes, taken without stopping the device."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dusknet.devices import HostCopy
from dusknet.formats.state import Arrays
from dusknet.model.weights_io import list_stored_tensors
from dusknet.training.distributed.sync import BufferSync
from dusknet.training.ema import MovingAverage
from dusknet.training.trainer import Trainer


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

    def __init__(self, trainer: Trainer) -> None:
        self._trainers, device, buffer_sync = trainer.members, trainer.device, BufferSync(trainer)
        self.sync_buffers = buffer_sync.sync_buffers
        self.averages: list[MovingAverage] = []
        self._live: dict[str, list[Tensor]] = {}
        for number, each in enumerate(self._trainers):
            state = {
                "weights": list_stored_tensors(each.net.layers, each.net.dialect),
                **each.state(),
            }
            if each.net.settings.ema_alpha:
                self.averages.append(MovingAverage(each.net))
                state["average"] = self.averages[-1].tensors
            self._live |= {f"{number}.{name}": tensors for name, tensors in state.items()}
        if buffer_sync.streams:
            self._live["0.streams"] = buffer_sync.streams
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
        values = values if self._stream is None else values.copy()
        parts = np.split(values, [*accumulate(self._sizes.values())])
        return dict(zip(self._sizes, parts, strict=False))


def _shaped_like(tensors: Sequence[Tensor], flat: Tensor) -> Iterator[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return (part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True))
