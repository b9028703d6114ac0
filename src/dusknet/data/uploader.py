"""Copies to the device that overlap its work."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import round_up

_ALIGNMENT = 64
_BULKY_BYTES = 8 << 20
_BULKY_AHEAD = 2
_DTYPES = {np.dtype("f4"): torch.float32, np.dtype("i8"): torch.int64, np.dtype("?"): torch.bool}


class _Place(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class StagedBatch(NamedTuple):
    """Small arrays travel in one buffer, since a copy costs the host the same at any size."""

    packed: Tensor
    places: list[_Place]
    pixels: list[Tensor]


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._bulky: deque[torch.cuda.Event] = deque()

    def stage(self, arrays: Sequence[NDArray[Any]], pixels: Sequence[Tensor] = ()) -> StagedBatch:
        """Pinned, as `pixels` must be, or a copy would block. Any thread may call this."""
        starts = [0, *accumulate(round_up(array.nbytes, _ALIGNMENT) for array in arrays)]
        packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._stream is not None)
        buffer, places = packed.numpy().data, []
        for array, start in zip(arrays, starts, strict=False):
            places.append(_Place(start, start + array.nbytes, _DTYPES[array.dtype], array.shape))
            buffer[start : start + array.nbytes] = array.tobytes()  # NumPy would let go of the GIL
        return StagedBatch(packed, places, list(pixels))

    def upload(self, parcel: StagedBatch) -> list[Tensor]:
        """The arrays, and then the pixels."""
        if self._stream is None:
            tensors = _unpacked(parcel.packed, parcel.places) + parcel.pixels
            return [tensor.to(self._device) for tensor in tensors]
        computing, staged = torch.cuda.current_stream(self._device), [parcel.packed, *parcel.pixels]
        if sum(tensor.nbytes for tensor in staged) > _BULKY_BYTES:
            self._keep_pace_with(computing)
        with torch.cuda.stream(self._stream):
            uploaded = [tensor.to(self._device, non_blocking=True) for tensor in staged]
        computing.wait_stream(self._stream)
        for tensor in uploaded:
            tensor.record_stream(computing)
        return _unpacked(uploaded[0], parcel.places) + uploaded[1:]

    def _keep_pace_with(self, computing: torch.cuda.Stream) -> None:
        """An upload holds its memory until the device gets to it, however far ahead the host is."""
        self._bulky.append(reached := torch.cuda.Event(blocking=True))
        reached.record(computing)
        if len(self._bulky) > _BULKY_AHEAD:
            self._bulky.popleft().synchronize()


def _unpacked(packed: Tensor, places: list[_Place]) -> list[Tensor]:
    return [packed[start:stop].view(dtype).view(shape) for start, stop, dtype, shape in places]
