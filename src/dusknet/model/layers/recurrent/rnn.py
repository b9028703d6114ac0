"""[rnn] and [crnn]: plain RNNs, in which the new state is f(input) + g(previous state)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, Shape
from dusknet.model.layers.recurrent.base import Recurrent, State, run_steps
from dusknet.model.layers.recurrent.parts import ConvolutionalParts, DenseParts
from dusknet.ops.activations import Activation

_STATE_ACTIVATIONS: dict[int, Activation] = {1: "logistic", 2: "loggy"}


@dataclass(frozen=True, kw_only=True)
class RnnOptions:
    output: Positive = 1
    hidden: Positive | None = None
    activation: Activation = "logistic"
    shortcut: bool = False
    """If set, the previous state is also added to the new state."""


@dataclass(frozen=True, kw_only=True)
class DenseOptions(RnnOptions):
    logistic: NonNegative = 0
    """Overrides the activation of the state-to-state layer: 1 is `logistic` and 2 is `loggy`."""


@dataclass(frozen=True, kw_only=True)
class PjreddiesOptions:
    """pjreddie's names for a [crnn]'s sizes. Setting either implies `pad=1`, as in his fork."""

    output_filters: Positive | None = None
    hidden_filters: Positive | None = None


class _VanillaRnn(Recurrent):
    def __init__(
        self,
        context: BuildContext,
        o: RnnOptions,
        parts: DenseParts | ConvolutionalParts,
        state_activation: Activation,
    ) -> None:
        super().__init__(context)
        self.shortcut, hidden = o.shortcut, o.hidden or o.output
        on_state = context.with_input(Shape(hidden))
        self.from_input = parts.make(context, hidden, o.activation)
        self.from_state = parts.make(on_state, hidden, state_activation)
        self.to_output = parts.make(on_state, o.output, o.activation)

    def step(self, projected: Tensor, state: State) -> State:
        (last,) = state
        hidden = projected + self.from_state(last)
        return (hidden + last if self.shortcut else hidden,)

    def read_out(self, hidden: Sequence[Tensor]) -> Tensor:
        return run_steps(self.to_output, hidden)


class Rnn(_VanillaRnn):
    def __init__(self, context: BuildContext) -> None:
        o, parts = context.section.read(DenseOptions), context.section.read(DenseParts)
        super().__init__(context, o, parts, _STATE_ACTIVATIONS.get(o.logistic, o.activation))


class Crnn(_VanillaRnn):
    def __init__(self, context: BuildContext) -> None:
        o, parts = context.section.read(RnnOptions), context.section.read(ConvolutionalParts)
        sizes = context.section.read(PjreddiesOptions)
        if sizes.output_filters or sizes.hidden_filters:
            o = replace(o, output=sizes.output_filters or o.output, hidden=sizes.hidden_filters)
            parts = replace(parts, pad=True)
        super().__init__(context, o, parts, o.activation)
