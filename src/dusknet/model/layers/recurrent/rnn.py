"""[rnn] and [crnn]: the state is the sum of a layer on the input and a layer on the last state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, Shape
from dusknet.model.layers.recurrent.base import Recurrent, State, each_step
from dusknet.model.layers.recurrent.parts import ConvolutionalParts, DenseParts
from dusknet.ops.activations import Activation

_STATE_ACTIVATIONS: dict[int, Activation] = {1: "logistic", 2: "loggy"}


@dataclass(frozen=True, kw_only=True)
class RnnOptions:
    output: Positive = 1
    hidden: Positive | None = None
    activation: Activation = "logistic"
    shortcut: bool = False
    """The last state is added too."""


@dataclass(frozen=True, kw_only=True)
class DenseOptions(RnnOptions):
    logistic: NonNegative = 0
    """Another activation for the layer on the state."""


@dataclass(frozen=True, kw_only=True)
class PjreddiesOptions:
    """His [crnn] has these spellings, and always pads."""

    output_filters: Positive | None = None
    hidden_filters: Positive | None = None


class _Simple(Recurrent):
    def __init__(
        self,
        context: BuildContext,
        o: RnnOptions,
        parts: DenseParts | ConvolutionalParts,
        state_activation: Activation,
    ) -> None:
        super().__init__(context)
        self.shortcut, hidden = o.shortcut, o.hidden or o.output
        on_state = context.fed(Shape(hidden))
        self.from_input = parts.make(context, hidden, o.activation)
        self.from_state = parts.make(on_state, hidden, state_activation)
        self.to_output = parts.make(on_state, o.output, o.activation)

    def step(self, driven: Tensor, state: State) -> State:
        (last,) = state
        hidden = driven + self.from_state(last)
        return (hidden + last if self.shortcut else hidden,)

    def read_out(self, hidden: Sequence[Tensor]) -> Tensor:
        return each_step(self.to_output, hidden)


class Rnn(_Simple):
    def __init__(self, context: BuildContext) -> None:
        o, parts = context.section.read(DenseOptions), context.section.read(DenseParts)
        super().__init__(context, o, parts, _STATE_ACTIVATIONS.get(o.logistic, o.activation))


class Crnn(_Simple):
    def __init__(self, context: BuildContext) -> None:
        o, parts = context.section.read(RnnOptions), context.section.read(ConvolutionalParts)
        his = context.section.read(PjreddiesOptions)
        if his.output_filters or his.hidden_filters:
            o = replace(o, output=his.output_filters or o.output, hidden=his.hidden_filters)
            parts = replace(parts, pad=True)
        super().__init__(context, o, parts, o.activation)
