"""Copying batches to the device on a separate CUDA stream, to overlap with computation."""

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
_LARGE_BYTES = 8 << 20
_MAX_LARGE_AHEAD = 2
_DTYPES = {np.dtype("f4"): torch.float32, np.dtype("i8"): torch.int64, np.dtype("?"): torch.bool}


class _Span(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class StagedBatch(NamedTuple):
    """A batch in host memory. Small arrays share one buffer, since each copy has a fixed cost."""

    packed: Tensor
    spans: list[_Span]
    pixels: list[Tensor]


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._large_uploads: deque[torch.cuda.Event] = deque()

    def stage(self, arrays: Sequence[NDArray[Any]], pixels: Sequence[Tensor] = ()) -> StagedBatch:
        """Pack `arrays` into pinned memory, on any thread. `pixels` must already be pinned."""
        starts = [0, *accumulate(round_up(array.nbytes, _ALIGNMENT) for array in arrays)]
        packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._stream is not None)
        buffer, spans = packed.numpy().data, []
        for array, start in zip(arrays, starts, strict=False):
            spans.append(_Span(start, start + array.nbytes, _DTYPES[array.dtype], array.shape))
            # Copy as bytes, because a NumPy copy would release the GIL and wait to get it back.
            buffer[start : start + array.nbytes] = array.tobytes()
        return StagedBatch(packed, spans, list(pixels))

    def upload(self, batch: StagedBatch) -> list[Tensor]:
        """Copy a batch to the device, and return its arrays followed by its pixels."""
        if self._stream is None:
            tensors = _unpack(batch.packed, batch.spans) + batch.pixels
            return [tensor.to(self._device) for tensor in tensors]
        compute_stream = torch.cuda.current_stream(self._device)
        staged = [batch.packed, *batch.pixels]
        if sum(tensor.nbytes for tensor in staged) > _LARGE_BYTES:
            self._throttle(compute_stream)
        with torch.cuda.stream(self._stream):
            uploaded = [tensor.to(self._device, non_blocking=True) for tensor in staged]
        compute_stream.wait_stream(self._stream)
        for tensor in uploaded:
            tensor.record_stream(compute_stream)
        return _unpack(uploaded[0], batch.spans) + uploaded[1:]

    def _throttle(self, compute_stream: torch.cuda.Stream) -> None:
        """Wait if the host is far ahead, since each upload holds device memory until it is used."""
        self._large_uploads.append(reached := torch.cuda.Event(blocking=True))
        reached.record(compute_stream)
        if len(self._large_uploads) > _MAX_LARGE_AHEAD:
            self._large_uploads.popleft().synchronize()


def _unpack(packed: Tensor, spans: list[_Span]) -> list[Tensor]:
    return [packed[start:stop].view(dtype).view(shape) for start, stop, dtype, shape in spans]
