"""Snapshots: host copies of every tensor that training changes, taken without a GPU stall."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dusknet.devices import HostCopy
from dusknet.formats.state import Arrays
from dusknet.training.distributed.sync import BufferSync
from dusknet.training.trainer import Trainer


@dataclass(frozen=True)
class Snapshot:
    seen: list[int]
    """The number of images that each network has seen."""
    arrays: Future[Arrays]
    """Flat arrays, keyed by network index and content, such as `0.weights` or `1.moments`."""
    _total: HostCopy

    def is_finite(self) -> bool:
        """Return whether all values are finite. This does not wait for later training steps."""
        return bool(self._total.wait().isfinite())


class Snapshots:
    def __init__(self, trainer: Trainer) -> None:
        self._trainers, device = trainer.members, trainer.device
        self.buffers = BufferSync(trainer)
        self._live: dict[str, list[Tensor]] = {}
        for index, member in enumerate(self._trainers):
            self._live |= {f"{index}.{name}": each for name, each in member.get_state().items()}
        if self.buffers.hidden_states:
            self._live["0.streams"] = self.buffers.hidden_states
        self._sizes = {name: sum(map(Tensor.numel, each)) for name, each in self._live.items()}
        self._tensors = [tensor for tensors in self._live.values() for tensor in tensors]
        # Allocate the staging buffer now, so that a lack of memory shows at once, not mid-run.
        self._staging = torch.empty(sum(self._sizes.values()), device=device)
        self._staged = _split_like(self._staging, self._tensors)
        self.nbytes = self._staging.nbytes
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "dusknet-copier")

    def take(self) -> Snapshot:
        """Copy the tensors to a staging buffer on the device, and start sending it to the host."""
        if self._stream is not None:  # The previous snapshot may still be reading the buffer.
            torch.cuda.current_stream(self._staging.device).wait_stream(self._stream)
        for staged, tensor in zip(self._staged, self._tensors, strict=True):
            staged.copy_(tensor)
        total, values = HostCopy(self._staging.sum()), HostCopy(self._staging, self._stream)
        seen = [member.net.seen for member in self._trainers]
        return Snapshot(seen, self._thread.submit(self._to_arrays, values), total)

    def restore(self, seen: list[int], arrays: Arrays) -> None:
        """Copy the arrays into the tensors in place, because CUDA graphs hold their addresses."""
        for trainer, count in zip(self._trainers, seen, strict=True):
            trainer.net.seen = count
        for name, tensors in self._live.items():
            parts = _split_like(torch.from_numpy(arrays[name]), tensors)
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part)

    def close(self) -> None:
        self._thread.shutdown()

    def _to_arrays(self, copy: HostCopy) -> Arrays:
        values = copy.wait().numpy()
        # Copy the values so that the pinned memory can be reused. Allocating more stalls the GPU.
        values = values if self._stream is None else values.copy()
        parts = np.split(values, [*accumulate(self._sizes.values())])
        return dict(zip(self._sizes, parts, strict=False))


def _split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
