"""Copies to the host that the host does not wait for."""

from contextlib import nullcontext

import torch
from torch import Tensor


class HostCopy:
    """Follows the work that is queued so far. On a stream of its own, it holds up no later work."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        self._arrived = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
            if self._arrived is not None:
                self._arrived.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy
