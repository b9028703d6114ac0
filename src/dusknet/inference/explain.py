"""The `dusknet explain` table: each inference step's kernel, time and any reason it is slow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import getitem
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.devices import time_on_device
from dusknet.graph.edit import BITS, FLOATS, get_args
from dusknet.inference.engine import Engine
from dusknet.inference.lowering import Step, Values
from dusknet.model.layers.base import INPUT, Layer
from dusknet.ops import binary, fused, int8
from dusknet.ops.activations import activate
from dusknet.ops.convolve import convolve

_BIT_OPS = binary.pack_bits, binary.pool_bits, binary.upsample_bits, binary.concat_bits
_TIMED_RUNS = 7


class _Row(NamedTuple):
    layers: str
    work: str
    output: str
    kernel: str
    nodes: list[Node]


def make_random_images(engine: Engine, batch: int) -> Tensor:
    """Make a seeded random input. For an RNN, `batch` is the number of sequences."""
    shape = batch * engine.net.settings.time_steps, *engine.net.shapes[INPUT]
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(engine.device)


def explain(engine: Engine, batch: int, timed: bool = False) -> str:
    """Return the plan's table. If `timed`, time each step alone on its real inputs."""
    seconds: dict[Node, float] = {}

    def time_step(step: Step, values: Values) -> object:
        seconds[step.node] = time_on_device(partial(step.run, values), engine.device, _TIMED_RUNS)
        return step.run(values)

    x = make_random_images(engine, batch)
    with engine.plan(x.shape) as plan:
        plan(x)
        if timed:
            plan.walk(time_step)
        return _format_table(_list_rows(plan.steps.values(), engine.net.layers), seconds)


def _list_rows(steps: Iterable[Step], layers: Sequence[Layer]) -> Iterator[_Row]:
    """Yield a row for each kernel launch. A layer's consecutive PyTorch calls share one row."""

    def get_row_key(step: Step) -> object:
        own_row = step.kernel != "PyTorch" or step.node.target in (*_BIT_OPS, fused.copy_to_buffer)
        return step.node if own_row else step.node.meta["layers"]

    shown = (step for step in steps if step.node.target is not getitem)
    for _, group in groupby(shown, get_row_key):
        first, *others = group
        nodes = [step.node for step in (first, *others)]
        numbers = sorted(first.node.meta["layers"])
        reasons = [f" ({node.meta['fallback']})" for node in nodes if "fallback" in node.meta]
        work = _describe_work(nodes, layers[numbers[0]])
        shape = " x ".join(map(str, reversed(nodes[-1].meta["shape"])))
        output = f"{shape} {_describe_output(nodes[-1])}"
        kernel = first.kernel + "".join(reasons)
        yield _Row(", ".join(map(str, numbers)), work, output, kernel, nodes)


def _format_table(rows: Iterable[_Row], seconds: Mapping[Node, float]) -> str:
    lines = [["layers", "work", "output", *(["ms"] if seconds else []), "kernel"]]
    for row in rows:
        time = [f"{1000 * sum(seconds[node] for node in row.nodes):.3f}"] if seconds else []
        lines.append([row.layers, row.work, row.output, *time, row.kernel])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _describe_work(nodes: list[Node], layer: Layer) -> str:
    first = nodes[0]
    if first.target is fused.fused_convolve:
        _, conv, residual = get_args(first)
        windows = ", ".join(map(str, conv.chain))
        kind = "xnor" if conv.binary else "int8" if conv.int8 else "convolve"
        return f"{kind} {windows}{' + add' if residual else ''}"
    if first.target in (*_BIT_OPS, fused.copy_to_buffer, int8.quantize):
        return _describe_call(first)
    if not any(node.target in (convolve, activate) for node in nodes):
        return layer.section.name
    return " + ".join(map(_describe_call, nodes))


def _describe_call(node: Node) -> str:
    if node.target is convolve:
        _, weight, _, geometry = get_args(node)
        return f"convolve {weight.shape[2]}x{weight.shape[3]}/{geometry.stride[1]}"
    if node.target is activate:
        return get_args(node)[1]
    return node.target.__name__.strip("_").replace("_", " ")  # type: ignore[union-attr]


def _describe_output(node: Node) -> str:
    if node.target is fused.fused_convolve:
        values = "bytes" if get_args(node)[1].output_quantization else "floats"
        names = {FLOATS: values, BITS: "bits"}
        return " and ".join(names[index] for index in sorted(get_args(u)[1] for u in node.users))
    if "quantization" in node.meta:
        return "bytes"
    return "words of bits" if node.target in _BIT_OPS else "floats"
