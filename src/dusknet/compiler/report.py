"""What an engine does for the cfg's input size, and how long it takes."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from dusknet.compiler.engine import Engine
from dusknet.compiler.explain import format_table, list_rows
from dusknet.compiler.lowering import Step, Values
from dusknet.layers.base import INPUT
from dusknet.timing import time_on_device

_RUNS_OF_A_STEP = 7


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
