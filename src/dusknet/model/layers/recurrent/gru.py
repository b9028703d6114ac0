"""[gru]: a gated recurrent unit. Its gates are update, reset and candidate, in that order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.formats.options import Positive
from dusknet.model.layers.base import BuildContext, Shape, WeightsLayout
from dusknet.model.layers.recurrent.base import Recurrent, State
from dusknet.model.layers.recurrent.parts import DenseParts, list_stored_gates, split_gates


@dataclass(frozen=True, kw_only=True)
class GruOptions:
    output: Positive = 1
    tanh: bool = False
    """If set, the candidate state's activation is tanh instead of a sigmoid."""


class Gru(Recurrent):
    gates = 3
    forks_order_gates_differently = True

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o, parts = context.section.read(GruOptions), context.section.read(DenseParts)
        self._activate = torch.tanh if o.tanh else torch.sigmoid
        on_state = context.with_input(Shape(o.output))
        self.from_input = parts.make(context, 3 * o.output, "linear")
        self.from_state = parts.make(on_state, 2 * o.output, "linear")
        self.from_reset_state = parts.make(on_state, o.output, "linear")

    def step(self, projected: Tensor, state: State) -> State:
        (last,) = state
        gates, candidate = projected.split(2 * last.shape[1], 1)
        update, reset = split_gates((gates + self.from_state(last)).sigmoid(), 2)
        candidate = self._activate(candidate + self.from_reset_state(reset * last))
        return (candidate.lerp(last, update),)

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        on_input = list_stored_gates(self.from_input, layout, range(3), 3)
        on_state = list_stored_gates(self.from_state, layout, range(2), 2)
        on_state += self.from_reset_state.list_stored(layout)
        return on_state + on_input if layout.pjreddies_gates else on_input + on_state
