"""A cfg's network as a PyTorch user would write it, with none of dusknet's kernels."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dusknet import Network
from dusknet.model.layers.base import INPUT
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.head import Head
from dusknet.model.layers.maxpool import MaxPool
from dusknet.model.layers.route import Route
from dusknet.ops.activations import activate
from dusknet.ops.batch_norm import EPSILON


class StockNetwork(nn.Module):
    """The network in floats, without the heads' decoding. For inference, batch norm is folded."""

    def __init__(self, net: Network, training: bool = False) -> None:
        super().__init__()
        self._sources, self.outputs = [layer.sources for layer in net.layers], net.output_layers
        self.layers = nn.ModuleList(_convert_layer(layer, training) for layer in net.layers)
        self.train(training).requires_grad_(training)

    def forward(self, x: Tensor) -> list[Tensor]:
        made = {INPUT: x}
        for index, layer in enumerate(self.layers):
            made[index] = layer(*(made[source] for source in self._sources[index]))
        return [made[index] for index in self.outputs]


def _convert_layer(layer: nn.Module, training: bool) -> nn.Module:
    match layer:
        case Convolutional():
            return _Convolution(layer, training)
        case Route():
            return _Route(layer)
        case MaxPool() if training:  # In inference, dusknet's layer is stock PyTorch already.
            return _MaxPool(layer)
    return nn.Identity() if isinstance(layer, Head) else deepcopy(layer)


class _Convolution(nn.Module):
    def __init__(self, layer: Convolutional, training: bool) -> None:
        super().__init__()
        o, self.activation = layer.options, layer.activation
        padding = o.dilation * (o.size // 2 if o.pad else o.padding)
        shape = layer.weight.shape[1] * o.groups, o.filters, o.size
        normalizes = training and layer.norm is not None
        self.sum = nn.Conv2d(*shape, o.window_stride, padding, o.dilation, o.groups, not normalizes)
        self.norm = nn.BatchNorm2d(o.filters) if normalizes else nn.Identity()
        if training:
            return
        gain, shift = torch.ones(o.filters), layer.bias.detach()
        if layer.norm is not None:
            gain = layer.norm.scale * (layer.norm.variance + EPSILON).rsqrt()
            shift = shift - gain * layer.norm.mean
        self.sum.load_state_dict({"weight": layer.weight * gain.view(-1, 1, 1, 1), "bias": shift})

    def forward(self, x: Tensor) -> Tensor:
        return activate(self.norm(self.sum(x)), self.activation)


class _Route(nn.Module):
    def __init__(self, layer: Route) -> None:
        super().__init__()
        self.groups, self.own = layer.options.groups, layer.options.group_id

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [x.chunk(self.groups, 1)[self.own] if self.groups > 1 else x for x in inputs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class _MaxPool(nn.Module):
    def __init__(self, layer: MaxPool) -> None:
        super().__init__()
        self.size, self.stride = layer.size, layer.options.stride

    def forward(self, x: Tensor) -> Tensor:
        if self.size % 2 == 0 and self.stride == 1:
            x = F.pad(x, (0, 1, 0, 1), value=-torch.inf)
        return F.max_pool2d(x, self.size, self.stride, (self.size - 1) // 2)
