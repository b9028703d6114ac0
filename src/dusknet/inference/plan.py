"""A compiled network bound to its buffers for one batch size, and the code that runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.devices import CAPTURE_LOCK, capture_graph, compute_on, use_device
from dusknet.graph.compile import Program
from dusknet.graph.edit import get_args
from dusknet.inference.branches import BranchStreams, find_ancestors, should_overlap
from dusknet.inference.lowering import Lowering, Step, Values

Visit = Callable[[Step, Values], object]
Result = TypeVar("Result")


@contextmanager
def reset_torch_modes(device: torch.device) -> Iterator[None]:
    """Turn off autograd, autocast and inference mode."""
    # Buffers made in inference mode could not be written to outside that mode.
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast, compute_on(device):
        yield


def _run_step(step: Step, values: Values) -> object:
    return step.run(values)


class Plan:
    """Runs a `Program` at one batch size. The first run turns each graph node into a `Step`.

    On a GPU, the second run captures a CUDA graph, and later runs replay it. On a CPU, runs after
    the first execute consecutive kernels as one native call, with no Python between them.
    """

    def __init__(self, program: Program, batch_size: int) -> None:
        self.backend = program.backend
        self._lowering = Lowering(program, batch_size)
        self._placeholder, *self._nodes, output = program.graph.nodes
        self._outputs: list[Node] = get_args(output)[0]
        self.input, self.writer = self._lowering.allocate_input(self._placeholder)
        last_user = {x: node for node in program.graph.nodes for x in node.all_input_nodes}
        self._dying = {
            node: [x for x in node.all_input_nodes if last_user[x] is node] for node in self._nodes
        }
        overlaps = should_overlap(program.graph, self.input)
        self._ancestors = find_ancestors(program.graph) if overlaps else {}
        self._lowered = self._calls_pytorch = False
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._merged: list[Callable[[Values], None]] = []
        self.steps: dict[Node, Step] = {}

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Run the network on `x`, and return fp32 copies of its outputs."""
        self.load(x)
        is_replay = list in self._captured  # Only then do all outputs have fixed addresses.
        outputs = self.run(list)
        if is_replay and self._copy_replayed:
            return self._copy_replayed()
        return [output.to(torch.float32, copy=True) for output in outputs]

    def load(self, x: Tensor) -> None:
        (self.writer.load if self.writer else self.input.copy_)(x)

    @cached_property
    def _copy_replayed(self) -> Callable[[], list[Tensor]] | None:
        _, outputs = self._captured[list]
        with CAPTURE_LOCK:
            return self.backend.make_output_copier(outputs) if self.backend else None

    def run(self, finish: Callable[[list[Tensor]], Result]) -> Result:
        """Run the network on `self.input`, and return `finish(outputs)`.

        The next run may overwrite the result. On a GPU, `finish` is captured in the CUDA graph,
        so it must not wait for the device.
        """
        if finish in self._captured:
            graph, result = self._captured[finish]
            graph.replay()
            return result
        if self.input.is_cuda:
            with CAPTURE_LOCK, use_device(self.input.device):
                if not self.steps:
                    # Compiling has freed an fp32 copy of the weights. If the buffers were carved
                    # out of its cached blocks, the rest of those blocks could never be released.
                    torch.cuda.empty_cache()
                result = finish(self.walk())
                if self._lowered:
                    self._captured[finish] = capture_graph(lambda: finish(self._walk_branches()))
        else:
            merges = self._lowered and self.input.is_cpu
            result = finish(self._walk_merged() if merges else self.walk())
        self._lowered = True
        return result

    def walk(self, visit: Visit = _run_step) -> list[Tensor]:
        """Run the network by calling `visit` on each step. Steps are built on first use."""
        values: Values = {self._placeholder: self.input}
        with reset_torch_modes(self.input.device):
            for node in self._nodes:
                if node not in self.steps:
                    in_use = self._find_concurrent_buffers(node) | values
                    self.steps[node] = self._lowering.lower(node, in_use, self._dying[node])
                self._visit_step(self.steps[node], visit, values)
        return [values[node] for node in self._outputs]

    def _find_concurrent_buffers(self, node: Node) -> Values:
        """Return the buffers that other branches read, as reusing one would make `node` wait."""
        if not self._ancestors:
            return {}
        before, steps = self._ancestors[node], self.steps.values()
        return {step.node: step.result for step in steps if not step.node.users.keys() <= before}

    def _walk_branches(self) -> list[Tensor]:
        if not self._ancestors:
            return self.walk()
        streams = BranchStreams()
        outputs = self.walk(streams.run_step)
        streams.join()
        return outputs

    def _visit_step(self, step: Step, visit: Visit, values: Values) -> None:
        values[step.node] = visit(step, values)
        for dead in self._dying[step.node]:
            del values[dead]

    def _walk_merged(self) -> list[Tensor]:
        self._merged = self._merged or list(self._merge_steps())
        values: Values = {self._placeholder: self.input}
        # Turning off autograd and autocast slows a small network by 5 %, so do it only for PyTorch.
        with reset_torch_modes(self.input.device) if self._calls_pytorch else nullcontext():
            for run in self._merged:
                run(values)
        return [values[node] for node in self._outputs]

    def _merge_steps(self) -> Iterator[Callable[[Values], None]]:
        for _, group in groupby(self.steps.values(), lambda step: step.result is None):
            steps = list(group)
            launches = [step.launch for step in steps if step.launch]
            if launches and self.backend and (merged := self.backend.merge(launches)):
                yield partial(_run_merged, merged.call, {step.node: step.result for step in steps})
            else:
                self._calls_pytorch = True
                yield from (partial(self._visit_step, step, _run_step) for step in steps)


def _run_merged(call: Callable[[], object], results: Values, values: Values) -> None:
    call()
    values.update(results)
