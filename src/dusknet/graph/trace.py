"""Recording a network as an FX graph of PyTorch calls and `@primitive` functions.

The network runs on an empty batch, which gives every shape at no cost. Values that depend only on
the weights are computed while tracing, and enter the graph as constants. A layer's `forward` must
therefore not branch on the batch size, and must not modify a tensor in place outside a primitive.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from dusknet.model.layers.base import Layer
from dusknet.model.network import Network


def trace(net: Network, empty_batch: Tensor, outputs: Sequence[int]) -> Graph:
    """Trace `net`. A node's `meta` holds its `shape` per image and the `layers` it came from."""
    recorder = _Recorder([empty_batch])

    def visit(index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        recorder.layer = index
        with recorder:
            return layer(*inputs)

    with torch.no_grad():
        results = net.run_layers(empty_batch, outputs, visit)
    recorder.graph.output([recorder.nodes[result] for result in results])
    return recorder.graph


def fold_constants(
    function: Callable[[list[Tensor]], list[Tensor]], empty_batches: list[Tensor]
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Trace `function`, and return a version whose input-independent values are precomputed."""
    with _Recorder(empty_batches) as recorder:
        results = function(empty_batches)
    recorder.graph.output([recorder.nodes[result] for result in results])
    interpreter = Interpreter(nn.Module(), graph=recorder.graph)
    return lambda inputs: interpreter.run(*inputs)


class _Recorder(TorchFunctionMode):
    def __init__(self, empty_batches: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.layer = Graph(), 0
        self.nodes = WeakTensorKeyDictionary()
        for empty_batch in empty_batches:
            self._register(empty_batch, self.graph.placeholder("images"))

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        parts = result if isinstance(result, tuple) else (result,)
        # A call that returns its input, as dropout does in evaluation mode, needs no node.
        if not (parts and all(isinstance(p, Tensor) and p not in self.nodes for p in parts)):
            return result

        sources = []

        def to_node(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value in self.nodes):
                return value
            sources.append(self.nodes[value])
            return sources[-1]

        recorded = map_aggregate((args, kwargs or {}), to_node)
        if sources:
            node = self.graph.call_function(function, *recorded)
            self._register(parts[0], node)
            for number, part in enumerate(result if isinstance(result, tuple) else ()):
                self._register(part, self.graph.call_function(getitem, (node, number)))
        return result

    def _register(self, value: Tensor, node: Node) -> None:
        node.meta = {"shape": tuple(value.shape[1:]), "layers": {self.layer}}
        self.nodes[value] = node
