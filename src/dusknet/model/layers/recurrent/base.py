"""The base class of recurrent layers, which unrolls a cell over time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dusknet.model.layers.base import BuildContext, Layer, Shape, WeightsLayout
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.ops.primitive import primitive

State = tuple[Tensor, ...]


class Recurrent(Layer):
    """A layer whose batch is time-major: step 1 of every sequence, then step 2, and so on."""

    states = 1
    """The number of tensors that make up the state."""
    gates = 1
    from_input: WeightedLayer
    """The sublayer that computes the input's contribution to every gate. It ignores the state."""

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.steps = context.time_steps
        self.stateful = False
        """Whether a call starts from the previous call's final state, instead of from zero."""
        self.state: State = ()

    def make_zero_state(self, projected: Tensor) -> Tensor:
        """Return zeros in the shape of a state tensor. `projected` is `from_input`'s output."""
        return torch.zeros_like(projected[:, : projected.shape[1] // self.gates])

    def step(self, projected: Tensor, state: State) -> State:
        """Return the next state, whose first tensor is the hidden state."""
        raise NotImplementedError

    def read_out(self, hidden: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(hidden))

    def forward(self, x: Tensor) -> Tensor:
        return _unroll(x, self)

    def reset_state(self, streams: Tensor) -> None:
        """Zero the saved state of the sequences that the boolean mask `streams` selects."""
        for part in self.state:
            part.masked_fill_(streams.view(-1, 1, 1, 1), 0)

    def list_parts(self) -> list[WeightedLayer]:
        return [part for part in self.children() if isinstance(part, WeightedLayer)]

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return [tensor for part in self.list_parts() for tensor in part.list_stored(layout)]

    def list_decayed(self) -> list[Tensor]:
        return [part.weight for part in self.list_parts()]

    def count_flops(self, output: Shape) -> int:
        return sum(part.count_flops(output) for part in self.list_parts())

    def unroll(self, x: Tensor) -> Tensor:
        if len(x) % self.steps:
            cause = f"needs a multiple of time_steps={self.steps} inputs, but gets {len(x)}"
            raise self.section.make_error(cause)
        inputs = x.chunk(self.steps if len(x) else 1)
        projected = run_steps(self.from_input, inputs).chunk(len(inputs))
        state = (self.make_zero_state(projected[0]),) * self.states
        carries_state = self.stateful and len(x) > 0
        if carries_state:
            self.state = self.state or tuple(part.clone() for part in state)
            state = tuple(part.clone() for part in self.state)
        hidden = []
        for one_step in projected:
            state = self.step(one_step, state)
            hidden.append(state[0])
        if carries_state:  # Save the state in place, because a CUDA graph needs fixed addresses.
            for kept, latest in zip(self.state, state, strict=True):
                kept.copy_(latest.detach().nan_to_num(0, 0, 0))
        return self.read_out(hidden)


def run_steps(part: WeightedLayer, steps: Iterable[Tensor]) -> Tensor:
    """Run a sublayer on all time steps at once, or one by one if its batch norm is training."""
    if part.training and part.norm is not None:
        return torch.cat([part(step) for step in steps])
    return part(torch.cat(list(steps)))


@primitive
def _unroll(x: Tensor, layer: Recurrent) -> Tensor:
    return layer.unroll(x)
