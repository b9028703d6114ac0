"""Running a function as a CUDA graph."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from dusknet.devices import capture_graph


class CudaGraphRunner:
    """Calls a function that works by side effect, as one graph for each shape of its inputs.

    The very first call runs eagerly, so that whatever the libraries set up once exists before any
    capture. The graphs never run together and return nothing, so they share one memory pool.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.forget()

    def forget(self) -> None:
        """Let go of the graphs and of their memory. A pool does not outlive its last graph."""
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None
        self._warm = False
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor, variant: Hashable = None) -> None:
        """`variant` must tell apart all else that changes what the function does."""
        if self._stream is None or not self._warm:
            self._function(*inputs)
            self._warm = True
            return
        key = variant, *(tensor.shape for tensor in inputs)
        if key not in self.graphs:
            self.graphs[key] = self._capture(inputs)
        graph, placeholders = self.graphs[key]
        for placeholder, tensor in zip(placeholders, inputs, strict=True):
            placeholder.copy_(tensor)
        graph.replay()

    def _capture(self, inputs: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        placeholders = [torch.empty_like(x) for x in inputs]
        graph, _ = capture_graph(lambda: self._function(*placeholders), self._pool, self._stream)
        return graph, placeholders
