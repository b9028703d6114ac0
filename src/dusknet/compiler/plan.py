"""A program laid out for one batch size: its maps, its steps, and on a GPU their CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.compiler.editing import arguments
from dusknet.compiler.lowering import Lowering, Step, Values
from dusknet.compiler.pipeline import Program
from dusknet.devices import capture, computing_on, on_device

Visit = Callable[[Step, Values], object]


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Without the caller's modes. Maps made in inference mode could not be written outside it."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast, computing_on(device):
        yield


class Plan:
    """The first run lowers each node as it comes to it. The second is captured, on a GPU."""

    def __init__(self, program: Program, images: int) -> None:
        self._lowering = Lowering(program, images)
        self._placeholder, *self._nodes, output = program.graph.nodes
        self._outputs: list[Node] = arguments(output)[0]
        self._input = self._lowering.input_map(self._placeholder)
        last_reader = {x: node for node in program.graph.nodes for x in node.all_input_nodes}
        self._dying = {
            node: [x for x in node.all_input_nodes if last_reader[x] is node]
            for node in self._nodes
        }
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor]] | None = None
        self.steps: dict[Node, Step] = {}

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Outputs in fp32 that are the caller's to keep."""
        self._input.copy_(x)
        if not self._captured and self._input.is_cuda and 0 < len(self.steps) == len(self._nodes):
            with on_device(self._input.device):
                self._captured = capture(self.walk)
        if self._captured:
            graph, outputs = self._captured
            graph.replay()
        else:
            outputs = self.walk()
        return [output.to(torch.float32, copy=True) for output in outputs]

    def walk(self, visit: Visit = lambda step, values: step.run(values)) -> list[Tensor]:
        values: Values = {self._placeholder: self._input}
        with undisturbed(self._input.device):
            for node in self._nodes:
                if node not in self.steps:
                    self.steps[node] = self._lowering.step(node, values, self._dying[node])
                values[node] = visit(self.steps[node], values)
                for dead in self._dying[node]:
                    del values[dead]
        return [values[node] for node in self._outputs]
