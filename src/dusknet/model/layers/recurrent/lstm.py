"""[lstm] and [conv_lstm]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive, Unsupported
from dusknet.model.layers.base import BuildContext, Shape, WeightsLayout
from dusknet.model.layers.recurrent.base import Recurrent, State
from dusknet.model.layers.recurrent.parts import (
    ConvolutionalParts,
    DenseParts,
    split_gates,
    stored_gates,
)
from dusknet.ops.activations import Activation, activate

_GATES = _FORGET, _INPUT, _CANDIDATE, _OUTPUT = range(4)
_PJREDDIES_ORDER = _INPUT, _FORGET, _OUTPUT, _CANDIDATE
_LIMIT_FOR_EACH_STEP = 32


@dataclass(frozen=True, kw_only=True)
class LstmOptions:
    output: Positive = 1


@dataclass(frozen=True, kw_only=True)
class ConvLstmOptions(LstmOptions):
    activation: Activation = "linear"
    """Of each part, before the gates sum them."""
    lstm_activation: Activation = "tanh"
    peephole: bool = False
    state_constrain: NonNegative | None = None
    """The cell's largest magnitude, or 0 for any."""
    bottleneck: Unsupported[bool] = False


class Lstm(Recurrent):
    states = 2
    forks_order_gates_differently = True

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        size, parts = context.section.read(LstmOptions).output, context.section.read(DenseParts)
        self.from_state = parts.make(context.fed(Shape(size)), 4 * size, "linear")
        self.from_input = parts.make(context, 4 * size, "linear")

    def blank(self, driven: Tensor) -> Tensor:
        return torch.zeros_like(split_gates(driven, 4)[0])

    def step(self, driven: Tensor, state: State) -> State:
        hidden, cell = state
        keep, admit, candidate, show = split_gates(driven + self.from_state(hidden), 4)
        cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), candidate.tanh())
        return show.sigmoid() * cell.tanh(), cell

    def stored(self, layout: WeightsLayout) -> list[Tensor]:
        order = _PJREDDIES_ORDER if layout.pjreddies_gates else _GATES
        return [t for part in self.parts() for t in stored_gates(part, layout, order, 4)]


class ConvLstm(Recurrent):
    ignored_options = ("shortcut", "time_normalizer")  # they act only with `bottleneck`
    states = 2

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(ConvLstmOptions)
        parts, on_state = context.section.read(ConvolutionalParts), context.fed(Shape(o.output))
        if o.output % parts.groups:
            raise context.section.error(f"groups must divide output={o.output}", "groups")
        self._groups, self._limit = parts.groups, o.state_constrain
        if self._limit is None:
            self._limit = _LIMIT_FOR_EACH_STEP * context.time_steps
        if o.peephole:
            self.from_last_cell = parts.make(on_state, 2 * o.output, o.activation)
            self.from_cell = parts.make(on_state, o.output, o.activation)
        self.from_state = parts.make(on_state, 4 * o.output, o.activation)
        self.from_input = parts.make(context, 4 * o.output, o.activation)

    def blank(self, driven: Tensor) -> Tensor:
        return torch.zeros_like(split_gates(driven, 4)[0])

    def step(self, driven: Tensor, state: State) -> State:
        o, (hidden, cell) = self.options, state
        keep, admit, candidate, show = split_gates(
            driven + self.from_state(hidden), 4, self._groups
        )
        if o.peephole:
            more_keep, more_admit = split_gates(self.from_last_cell(cell), 2, self._groups)
            keep, admit = keep + more_keep, admit + more_admit
        cell = keep.sigmoid() * cell + admit.sigmoid() * activate(candidate, o.lstm_activation)
        if o.peephole:
            show = show + self.from_cell(cell)
        hidden = show.sigmoid() * activate(cell, o.lstm_activation)
        return hidden, cell.clamp(-self._limit, self._limit) if self._limit else cell

    def stored(self, layout: WeightsLayout) -> list[Tensor]:
        tensors = []
        for part in self.parts():
            gates = len(part.bias) // self.options.output
            tensors += stored_gates(part, layout, range(gates), gates, self._groups)
        return tensors
