"""The connected or convolutional sublayers from which a recurrent cell is built."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, WeightsLayout
from dusknet.model.layers.connected import Connected, ConnectedOptions
from dusknet.model.layers.convolutional import Convolutional, ConvolutionalOptions
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.ops.activations import Activation


@dataclass(frozen=True, kw_only=True)
class DenseParts:
    batch_normalize: bool = False

    def make(self, context: BuildContext, outputs: int, activation: Activation) -> WeightedLayer:
        options = ConnectedOptions(output=outputs, activation=activation, **vars(self))
        return Connected(context, options)


@dataclass(frozen=True, kw_only=True)
class ConvolutionalParts:
    batch_normalize: bool = False
    size: Positive = 3
    stride: Positive = 1
    dilation: Positive = 1
    groups: Positive = 1
    pad: bool = False
    padding: NonNegative = 0
    xnor: bool = False

    def make(self, context: BuildContext, outputs: int, activation: Activation) -> WeightedLayer:
        options = ConvolutionalOptions(filters=outputs, activation=activation, **vars(self))
        return Convolutional(context, options)


def split_gates(y: Tensor, gates: int, groups: int = 1) -> list[Tensor]:
    """Split `y` into one tensor per gate. Its channels are ordered by group, then by gate."""
    by_gate = y.unflatten(1, (groups, gates, y.shape[1] // (groups * gates)))
    return [gate.flatten(1, 2) for gate in by_gate.unbind(2)]


def list_stored_gates(
    part: WeightedLayer, layout: WeightsLayout, order: Iterable[int], gates: int, groups: int = 1
) -> list[Tensor]:
    """List a sublayer's tensors gate by gate, since a weights file stores each gate as a layer."""

    def take_gate(tensor: Tensor, gate: int) -> Tensor:
        axis = 1 if layout.transposed and tensor.dim() == 2 else 0
        return tensor.unflatten(axis, (groups, gates, -1)).select(axis + 1, gate)

    return [take_gate(tensor, gate) for gate in order for tensor in part.list_stored(layout)]
