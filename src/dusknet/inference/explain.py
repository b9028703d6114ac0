"""A plan as a table of its steps, their kernels and their times."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import getitem
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.devices import time_on_device
from dusknet.graph.edit import get_args
from dusknet.graph.passes.fuse_conv import FLOATS
from dusknet.inference.engine import Engine
from dusknet.inference.lowering import Step, Values
from dusknet.model.layers.base import INPUT, Layer
from dusknet.ops import binary, fused
from dusknet.ops.activations import activate
from dusknet.ops.convolve import convolve

_OF_SIGNS = binary.pack_bits, binary.pool_bits, binary.upsample_bits, binary.concat_bits
_RUNS_OF_A_STEP = 7


class Row(NamedTuple):
    layers: str
    work: str
    output: str
    kernel: str
    nodes: list[Node]


def list_rows(steps: Iterable[Step], layers: Sequence[Layer]) -> Iterator[Row]:
    """One for each kernel, and one for each layer's run of PyTorch calls."""

    def owner(step: Step) -> object:
        own_row = step.kernel != "PyTorch" or step.node.target in (*_OF_SIGNS, fused.copy_to_buffer)
        return step.node if own_row else step.node.meta["layers"]

    shown = (step for step in steps if step.node.target is not getitem)
    for _, group in groupby(shown, owner):
        first, *others = group
        nodes = [step.node for step in (first, *others)]
        numbers = sorted(first.node.meta["layers"])
        reasons = [f" ({node.meta['fallback']})" for node in nodes if "fallback" in node.meta]
        yield Row(
            ", ".join(map(str, numbers)),
            _work(nodes, layers[numbers[0]]),
            f"{' x '.join(map(str, reversed(nodes[-1].meta['shape'])))} {_kind(nodes[-1])}",
            first.kernel + "".join(reasons),
            nodes,
        )


def format_table(shown: Iterable[Row], seconds: Mapping[Node, float] | None = None) -> str:
    lines = [["layers", "work", "output", *["ms"] * bool(seconds), "kernel"]]
    for row in shown:
        time = [f"{1000 * sum(seconds[node] for node in row.nodes):.3f}"] if seconds else []
        lines.append([row.layers, row.work, row.output, *time, row.kernel])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _work(nodes: list[Node], layer: Layer) -> str:
    first = nodes[0]
    if first.target is fused.fused_convolve:
        _, filters, residual = get_args(first)
        return f"{'xnor' if filters.binary else 'convolve'} {filters}{' + add' * bool(residual)}"
    if first.target in (*_OF_SIGNS, fused.copy_to_buffer):
        return _call_name(first)
    if not any(node.target in (convolve, activate) for node in nodes):
        return layer.section.name
    return " + ".join(map(_call_name, nodes))


def _call_name(node: Node) -> str:
    if node.target is convolve:
        _, weight, _, geometry = get_args(node)
        return f"convolve {weight.shape[2]}x{weight.shape[3]}/{geometry.stride[1]}"
    if node.target is activate:
        return get_args(node)[1]
    return node.target.__name__.strip("_").replace("_", " ")  # type: ignore[union-attr]


def _kind(node: Node) -> str:
    if node.target is fused.fused_convolve:
        kinds = ("floats" if user.args[1] == FLOATS else "signs" for user in node.users)
        return " and ".join(sorted(kinds))
    return "words of signs" if node.target in _OF_SIGNS else "floats"


def make_random_images(engine: Engine, batch: int) -> Tensor:
    """For a recurrent network, so many sequences."""
    generator, batch = torch.Generator().manual_seed(0), batch * engine.net.settings.time_steps
    return torch.rand(batch, *engine.net.shapes[INPUT], generator=generator).to(engine.device)


def explain(engine: Engine, batch: int, timed: bool = False) -> str:
    """A table of the steps. If `timed`, each is run alone, on what the steps before it made."""
    seconds: dict[Node, float] = {}

    def time(step: Step, values: Values) -> object:
        seconds[step.node] = time_on_device(
            partial(step.run, values), engine.device, _RUNS_OF_A_STEP
        )
        return step.run(values)

    x = make_random_images(engine, batch)
    with engine.plan(x.shape) as plan:
        plan(x)
        if timed:
            plan.walk(time)
        return format_table(list_rows(plan.steps.values(), engine.net.layers), seconds)
