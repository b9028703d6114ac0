"""Casting the convolutions' fp32 weights for a step, and accumulating their gradients.

Left to autograd, each layer would launch five small kernels to cast its weights and to add up its
gradients. Here one kernel casts all the weights. No later layer needs a weight's gradient, so a GPU
computes and accumulates it on a second stream, in the gaps that the backward pass leaves.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Job = Callable[[], Iterable[Tensor]]
"""Computes the gradients of one layer's parameters."""

# A job keeps its layer's input and gradient in memory, so only this many may be unfinished.
_MAX_PENDING = 1

_active: ContextVar["MasterWeights | None"] = ContextVar("master_weights", default=None)


class MasterWeights:
    """Manages `parameters`, which are views of `buffer` and already have a `grad`."""

    def __init__(self, buffer: Tensor, dtype: torch.dtype, parameters: list[Tensor]) -> None:
        self._buffer = buffer
        self._cast_buffer = buffer.to(dtype) if parameters else buffer
        self._casts = {
            each: self._cast_buffer.as_strided(each.shape, each.stride(), each.storage_offset())
            for each in parameters
        }
        self._stream = torch.cuda.Stream(buffer.device) if buffer.is_cuda else None
        self._pending: deque[tuple[torch.cuda.Event, Job]] = deque()

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._casts

    def update_casts(self) -> None:
        self._cast_buffer.copy_(self._buffer)

    def get_cast(self, parameter: Tensor) -> Tensor:
        return self._casts[parameter]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Take charge of the parameters during the enclosed forward and backward pass."""
        token = _active.set(self)
        try:
            yield
        finally:  # Even after an error, a CUDA graph's capture must end with the streams joined.
            _active.reset(token)
            self.wait()

    def accumulate(self, parameters: Sequence[Tensor], job: Job) -> None:
        """Add the job's gradients to the parameters' `grad`, after the work queued so far."""
        if self._stream is None:
            _add_gradients(parameters, job)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                _add_gradients(parameters, job)
        finally:  # Keep the job until the main stream waits, so its tensors are not reused early.
            self._pending.append((self._stream.record_event(), job))
        self.wait(_MAX_PENDING)

    def wait(self, keep_pending: int = 0) -> None:
        """Make the current stream wait for all the jobs, except the last `keep_pending`."""
        while len(self._pending) > keep_pending:
            finished, _ = self._pending.popleft()
            finished.wait()


def find_master(parameter: Tensor) -> MasterWeights | None:
    master = _active.get()
    return master if master is not None and parameter in master else None


def _add_gradients(parameters: Sequence[Tensor], job: Job) -> None:
    for parameter, gradient in zip(parameters, job(), strict=True):
        assert parameter.grad is not None
        parameter.grad += gradient
