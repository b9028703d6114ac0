"""The maps that a plan's kernels write."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from dusknet.kernels.buffers import allocate, count_elements, view_as_buffer


class Arena:
    """A map that is written whole may lie in any free block that is large enough.

    One with a margin or spare channels is reused only in the same layout, so that those stay zero.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[Hashable, list[Tensor]] = defaultdict(list)

    def take(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        margin: int,
        channel_multiple: int,
        live: Iterable[object],
        spent: Tensor | None = None,
    ) -> Tensor:
        """A map of which no `live` value is a view. It is `spent`, or does not overlap that."""
        layout, busy = (margin, channel_multiple), {_memory(each) for each in _tensors(live)}
        is_whole = not margin and shape[1] % channel_multiple == 0
        blocks = self._blocks[dtype if is_whole else (dtype, shape, layout)]
        size = count_elements(shape, *layout)
        for block in sorted(blocks, key=len):
            if len(block) >= size and _memory(block) not in busy:
                free = view_as_buffer(block, shape, *layout)
                if spent is None or _memory(spent) != _memory(block) or free.is_set_to(spent):
                    return free
        blocks.append(allocate(size, dtype, self._device))
        return view_as_buffer(blocks[-1], shape, *layout)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Iterable[object]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
