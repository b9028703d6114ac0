"""Running a cell over time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer, Shape, WeightsLayout
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.ops.primitive import primitive

State = tuple[Tensor, ...]


class Recurrent(Layer):
    """Its batch is time-major: the first step of every stream, then the second, and so on."""

    states = 1
    """How many tensors make up the state."""
    from_input: WeightedLayer
    """The part that reads the input, and so needs no earlier step."""

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.steps = context.time_steps
        self.remembers = False
        """Whether a call starts from the state that the last one left, instead of from zero."""
        self.memory: State = ()

    def blank(self, driven: Tensor) -> Tensor:
        """A part of the state at its start, given one step's output of `from_input`."""
        return torch.zeros_like(driven)

    def step(self, driven: Tensor, state: State) -> State:
        """The next state. Its first part is the hidden one."""
        raise NotImplementedError

    def read_out(self, hidden: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(hidden))

    def forward(self, x: Tensor) -> Tensor:
        return _over_time(x, self)

    def forget(self, streams: Tensor) -> None:
        """Zero the remembered state of the streams that this mask marks."""
        for part in self.memory:
            part.masked_fill_(streams.view(-1, 1, 1, 1), 0)

    def parts(self) -> list[WeightedLayer]:
        return [part for part in self.children() if isinstance(part, WeightedLayer)]

    def stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [tensor for part in self.parts() for tensor in part.stored(layout)]

    def decayed(self) -> list[Tensor]:
        return [part.weight for part in self.parts()]

    def operations(self, output: Shape) -> int:
        return sum(part.operations(output) for part in self.parts())

    def unrolled(self, x: Tensor) -> Tensor:
        if len(x) % self.steps:
            cause = f"needs a multiple of time_steps={self.steps} inputs, but gets {len(x)}"
            raise self.section.error(cause)
        inputs = x.chunk(self.steps if len(x) else 1)
        driven = each_step(self.from_input, inputs).chunk(len(inputs))
        state = blank = (self.blank(driven[0]),) * self.states
        remembers = self.remembers and len(x) > 0
        if remembers:
            self.memory = self.memory or tuple(part.clone() for part in blank)
            state = tuple(part.clone() for part in self.memory)
        hidden = []
        for one in driven:
            state = self.step(one, state)
            hidden.append(state[0])
        if remembers:  # in place, for CUDA graphs; and an overflow must not be carried on
            for kept, latest in zip(self.memory, state, strict=True):
                kept.copy_(latest.detach().nan_to_num(0, 0, 0))
        return self.read_out(hidden)


def each_step(part: WeightedLayer, steps: Iterable[Tensor]) -> Tensor:
    """All in one batch, unless batch norm has to take each step's own statistics."""
    if part.training and part.norm is not None:
        return torch.cat([part(step) for step in steps])
    return part(torch.cat(list(steps)))


@primitive
def _over_time(x: Tensor, layer: Recurrent) -> Tensor:
    return layer.unrolled(x)
