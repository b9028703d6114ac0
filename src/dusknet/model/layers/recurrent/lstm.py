"""[lstm] and [conv_lstm]: long short-term memory, with dense or convolutional gates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive, Unsupported
from dusknet.model.layers.base import BuildContext, Shape, WeightsLayout
from dusknet.model.layers.recurrent.base import Recurrent, State
from dusknet.model.layers.recurrent.parts import (
    ConvolutionalParts,
    DenseParts,
    list_stored_gates,
    split_gates,
)
from dusknet.ops.activations import Activation, activate

_GATES = _FORGET, _INPUT, _CANDIDATE, _OUTPUT = range(4)
_PJREDDIES_ORDER = _INPUT, _FORGET, _OUTPUT, _CANDIDATE
_CELL_LIMIT_PER_STEP = 32


@dataclass(frozen=True, kw_only=True)
class LstmOptions:
    output: Positive = 1


@dataclass(frozen=True, kw_only=True)
class ConvLstmOptions(LstmOptions):
    activation: Activation = "linear"
    """The activation applied to each convolution's output, before a gate sums those outputs."""
    lstm_activation: Activation = "tanh"
    peephole: bool = False
    state_constrain: NonNegative | None = None
    """The limit on the cell state's magnitude. 0 means no limit."""
    bottleneck: Unsupported[bool] = False


class Lstm(Recurrent):
    states = 2
    gates = 4
    forks_order_gates_differently = True

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        size, parts = context.section.read(LstmOptions).output, context.section.read(DenseParts)
        self.from_state = parts.make(context.with_input(Shape(size)), 4 * size, "linear")
        self.from_input = parts.make(context, 4 * size, "linear")

    def step(self, projected: Tensor, state: State) -> State:
        hidden, cell = state
        forget, input_, candidate, output = split_gates(projected + self.from_state(hidden), 4)
        cell = torch.addcmul(forget.sigmoid() * cell, input_.sigmoid(), candidate.tanh())
        return output.sigmoid() * cell.tanh(), cell

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        order = _PJREDDIES_ORDER if layout.pjreddies_gates else _GATES
        return [t for part in self.list_parts() for t in list_stored_gates(part, layout, order, 4)]


class ConvLstm(Recurrent):
    ignored_options = ("shortcut", "time_normalizer")  # Only `bottleneck` uses these options.
    states = 2
    gates = 4

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(ConvLstmOptions)
        parts = context.section.read(ConvolutionalParts)
        on_state = context.with_input(Shape(o.output))
        if o.output % parts.groups:
            raise context.section.make_error(f"groups must divide output={o.output}", "groups")
        self._groups, self._limit = parts.groups, o.state_constrain
        if self._limit is None:
            self._limit = _CELL_LIMIT_PER_STEP * context.time_steps
        if o.peephole:
            self.from_last_cell = parts.make(on_state, 2 * o.output, o.activation)
            self.from_cell = parts.make(on_state, o.output, o.activation)
        self.from_state = parts.make(on_state, 4 * o.output, o.activation)
        self.from_input = parts.make(context, 4 * o.output, o.activation)

    def step(self, projected: Tensor, state: State) -> State:
        o, (hidden, cell) = self.options, state
        summed = projected + self.from_state(hidden)
        forget, input_, candidate, output = split_gates(summed, 4, self._groups)
        if o.peephole:
            peep_forget, peep_input = split_gates(self.from_last_cell(cell), 2, self._groups)
            forget, input_ = forget + peep_forget, input_ + peep_input
        cell = forget.sigmoid() * cell + input_.sigmoid() * activate(candidate, o.lstm_activation)
        if o.peephole:
            output = output + self.from_cell(cell)
        hidden = output.sigmoid() * activate(cell, o.lstm_activation)
        return hidden, cell.clamp(-self._limit, self._limit) if self._limit else cell

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        tensors = []
        for part in self.list_parts():
            gates = len(part.bias) // self.options.output
            tensors += list_stored_gates(part, layout, range(gates), gates, self._groups)
        return tensors
