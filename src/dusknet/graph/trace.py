"""Recording a network as a graph of primitives and PyTorch calls.

The network runs on a batch of no images, which costs nothing and gives every shape. Whatever
depends on the weights alone is computed there and then, and enters the graph as a constant. So a
`forward` may branch on any size but the batch's, and must write in place only inside a primitive.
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


def trace(net: Network, nothing: Tensor, outputs: Sequence[int]) -> Graph:
    """Each node's `meta` has its `shape` for one image, and the `layers` whose work it does."""
    recorder = _Recorder([nothing])

    def visit(index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        recorder.layer = index
        with recorder:
            return layer(*inputs)

    with torch.no_grad():
        results = net.walk(nothing, outputs, visit)
    recorder.graph.output([recorder.nodes[result] for result in results])
    return recorder.graph


def fold_constants(
    function: Callable[[list[Tensor]], list[Tensor]], nothings: list[Tensor]
) -> Callable[[list[Tensor]], list[Tensor]]:
    """`function` for inputs like these empty batches, with what does not depend on them done."""
    with _Recorder(nothings) as recorder:
        results = function(nothings)
    recorder.graph.output([recorder.nodes[result] for result in results])
    interpreter = Interpreter(nn.Module(), graph=recorder.graph)
    return lambda inputs: interpreter.run(*inputs)


class _Recorder(TorchFunctionMode):
    def __init__(self, nothings: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.layer = Graph(), 0
        self.nodes = WeakTensorKeyDictionary()
        for nothing in nothings:
            self._note(nothing, self.graph.placeholder("images"))

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        parts = result if isinstance(result, tuple) else (result,)
        # A call that hands back its input, as dropout does here, needs no node.
        if not (parts and all(isinstance(p, Tensor) and p not in self.nodes for p in parts)):
            return result

        sources = []

        def node_of(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value in self.nodes):
                return value
            sources.append(self.nodes[value])
            return sources[-1]

        recorded = map_aggregate((arguments, keywords or {}), node_of)
        if sources:
            node = self.graph.call_function(function, *recorded)
            self._note(parts[0], node)
            for number, part in enumerate(result if isinstance(result, tuple) else ()):
                self._note(part, self.graph.call_function(getitem, (node, number)))
        return result

    def _note(self, value: Tensor, node: Node) -> None:
        node.meta = {"shape": tuple(value.shape[1:]), "layers": {self.layer}}
        self.nodes[value] = node
