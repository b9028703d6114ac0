"""The maps that a plan's kernels write."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from dusknet.kernels.maps import new_map


class Arena:
    """Reuses a map only as one of the same layout, so that its margin stays zero."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._maps: dict[Hashable, list[Tensor]] = {}

    def take(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        margin: int,
        channel_multiple: int,
        live: Iterable[object],
    ) -> Tensor:
        """A map of which no `live` value is a view."""
        busy = {_memory(tensor) for tensor in _tensors(live)}
        alike = self._maps.setdefault((shape, dtype, margin, channel_multiple), [])
        free = next((each for each in alike if _memory(each) not in busy), None)
        if free is None:
            alike.append(free := new_map(shape, dtype, self._device, margin, channel_multiple))
        return free


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Iterable[object]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
