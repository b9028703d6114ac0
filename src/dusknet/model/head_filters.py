"""The convolution filters that compute a detection head's input, and their starting values."""

import math
from collections.abc import Sequence

import torch

from dusknet.model.layers.base import INPUT, Layer
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.route import Route

_OBJECTNESS = 4  # The entries of an anchor are x, y, w, h, objectness and the classes.
_OBJECTNESS_BIAS = 12.0  # Its sigmoid is 1 to five decimals.
# Nearly every anchor position is background, and with objectness held at 1, only the class scores
# can say so. If they start at the usual 0.01, a short run spends half its steps on lowering them.
_FOREGROUND_PRIOR = 0.001


def find_head_filters(layers: Sequence[Layer], index: int) -> list[tuple[Convolutional, int]]:
    """Return the convolution and the filter number behind each input channel of head `index`.

    The list is empty unless the head reads convolutions, either directly or through routes.
    """
    return _trace_channels(layers, layers[index].sources[0])


@torch.no_grad()
def init_task_aligned_head(layers: Sequence[Layer], index: int, classes: int) -> None:
    """Start a head with an objectness of 1, and class scores that sum to the foreground prior."""
    class_bias = math.log(_FOREGROUND_PRIOR / classes)
    biases = [0.0] * _OBJECTNESS + [_OBJECTNESS_BIAS] + [class_bias] * classes
    for channel, (convolution, number) in enumerate(find_head_filters(layers, index)):
        convolution.bias[number] = biases[channel % len(biases)]


def _trace_channels(layers: Sequence[Layer], index: int) -> list[tuple[Convolutional, int]]:
    layer = None if index == INPUT else layers[index]
    if isinstance(layer, Convolutional):
        return [(layer, number) for number in range(layer.options.filters)]
    if not isinstance(layer, Route) or layer.options.groups > 1:
        return []
    parts = [_trace_channels(layers, source) for source in layer.sources]
    return [each for part in parts for each in part] if all(parts) else []
