"""Starting a binary network from its float twin, a trained network with the same convolutions."""

import torch

from dusknet.formats.weights import Weights
from dusknet.model.layers.base import WeightsLayout
from dusknet.model.network import Network

BINARY_PRESET, TWIN_PRESET = "binary", "small"


def is_float_twin(candidate: Network, binary: Network) -> bool:
    """Compare the convolutions' shapes, apart from the last ones, which depend on the classes."""

    def list_shapes(net: Network) -> list[torch.Size]:
        return [layer.weight.shape for layer in net.convolutions.values() if layer.norm]

    return not candidate.has_binary_weights and list_shapes(candidate) == list_shapes(binary)


@torch.no_grad()
def copy_from_twin(twin: Network, binary: Network) -> Weights:
    """Return weights for `binary` to start from.

    A binary layer takes only the filters. The twin's batch norm was fitted to a ReLU after it, and
    would leave most of the next layer's inputs with one sign. The twin's last layers would give
    wild outputs on these new features, so they start at zero.
    """
    pairs = zip(twin.convolutions.values(), binary.convolutions.values(), strict=True)
    for source, target in pairs:
        if target.binary_weights:
            target.weight.copy_(source.weight)
        elif target.norm is None:
            target.weight.zero_()
        else:
            layout = WeightsLayout()
            torch._foreach_copy_(target.list_stored(layout), source.list_stored(layout))
    return binary.take_snapshot()
