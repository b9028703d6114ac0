"""A program laid out for one batch size: its maps, its steps, and on a GPU their CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial, reduce
from itertools import groupby
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.devices import CAPTURE_LOCK, capture_graph, compute_on, use_device
from dusknet.graph.compile import Program
from dusknet.graph.edit import get_args
from dusknet.inference.lowering import Fixed, Lowering, Step, Values

Visit = Callable[[Step, Values], object]
Result = TypeVar("Result")


@contextmanager
def reset_torch_modes(device: torch.device) -> Iterator[None]:
    """Without the caller's modes. Maps made in inference mode could not be written outside it."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast, compute_on(device):
        yield


def _run(step: Step, values: Values) -> object:
    return step.run(values)


class Plan:
    """The first run lowers each node as it comes to it. After the second, Python stands aside.

    On a GPU the steps are captured as a graph. On a CPU each run of kernels becomes one call.
    """

    def __init__(self, program: Program, images: int) -> None:
        self._lowering, self.backend = Lowering(program, images), program.backend
        self._placeholder, *self._nodes, output = program.graph.nodes
        self._outputs: list[Node] = get_args(output)[0]
        self.input, self.writer = self._lowering.input_map(self._placeholder)
        last_reader = {x: node for node in program.graph.nodes for x in node.all_input_nodes}
        self._dying = {
            node: [x for x in node.all_input_nodes if last_reader[x] is node]
            for node in self._nodes
        }
        self._lowered = False
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._merged: list[Callable[[Values], None]] = []
        self.steps: dict[Node, Step] = {}

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Outputs in fp32 that are the caller's to keep."""
        (self.writer.load if self.writer else self.input.copy_)(x)
        return [output.to(torch.float32, copy=True) for output in self.run(list)]

    def run(self, then: Callable[[list[Tensor]], Result]) -> Result:
        """`then` of the outputs for what `input` holds. The next run may overwrite the result.

        On a GPU `then` becomes part of a graph, so it must not wait for the device.
        """
        if then in self._captured:
            graph, result = self._captured[then]
            graph.replay()
            return result
        if self.input.is_cuda:
            with CAPTURE_LOCK, use_device(self.input.device):
                result = then(self.walk())
                if self._lowered:
                    self._captured[then] = capture_graph(lambda: then(self.walk()))
        else:
            merges = self._lowered and self.input.is_cpu
            result = then(self._walk_merged() if merges else self.walk())
        self._lowered = True
        return result

    def walk(self, visit: Visit = _run) -> list[Tensor]:
        values: Values = {self._placeholder: self.input}
        with reset_torch_modes(self.input.device):
            for node in self._nodes:
                if node not in self.steps:
                    self.steps[node] = self._lowering.step(node, values, self._dying[node])
                self._take(self.steps[node], visit, values)
        return [values[node] for node in self._outputs]

    def _walk_merged(self) -> list[Tensor]:
        self._merged = self._merged or list(self._merge())
        values: Values = {self._placeholder: self.input}
        # Our own kernels know no modes, and setting those costs a small network 5 % of its time.
        with reset_torch_modes(self.input.device) if self._calls_pytorch else nullcontext():
            for part in self._merged:
                part(values)
        return [values[node] for node in self._outputs]

    @cached_property
    def _calls_pytorch(self) -> bool:
        return not all(map(_adds_up, self.steps.values()))

    def _take(self, step: Step, visit: Visit, values: Values) -> None:
        values[step.node] = visit(step, values)
        for dead in self._dying[step.node]:
            del values[dead]

    def _merge(self) -> Iterator[Callable[[Values], None]]:
        for adds_up, steps in groupby(self.steps.values(), _adds_up):
            if adds_up:
                yield _as_one({step.node: step.fixed for step in steps if step.fixed})
            else:
                yield from (partial(self._take, step, _run) for step in steps)


def _adds_up(step: Step) -> bool:
    """The CPU kernels' calls add up to one call."""
    launch = step.fixed and step.fixed.launch
    return step.fixed is not None and (not launch or hasattr(launch.call, "__add__"))


def _as_one(steps: dict[Node, Fixed]) -> Callable[[Values], None]:
    results = {node: each.result for node, each in steps.items()}
    calls = [each.launch.call for each in steps.values() if each.launch]
    call = reduce(add, calls) if calls else lambda: None

    def run(values: Values) -> None:
        call()
        values.update(results)

    return run
