"""A cfg's network as a PyTorch user would write it, with none of dusknet's kernels."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dusknet import Network
from dusknet.model.layers.base import INPUT, Shape
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.head import Head
from dusknet.model.layers.maxpool import MaxPool
from dusknet.model.layers.route import Route
from dusknet.model.layers.shortcut import Shortcut
from dusknet.model.layers.upsample import Upsample
from dusknet.ops.activations import activate
from dusknet.ops.batch_norm import EPSILON


class StockNetwork(nn.Module):
    """The network in floats, without the heads' decoding. For inference, batch norm is folded."""

    def __init__(self, net: Network, training: bool = False) -> None:
        super().__init__()
        self._sources, self.outputs = [layer.sources for layer in net.layers], net.output_layers
        indices = range(len(net.layers))
        self.layers = nn.ModuleList(_convert_layer(net, index, training) for index in indices)
        self.train(training).requires_grad_(training)

    def forward(self, x: Tensor) -> list[Tensor]:
        made = {INPUT: x}
        for index, layer in enumerate(self.layers):
            made[index] = layer(*(made[source] for source in self._sources[index]))
        return [made[index] for index in self.outputs]


def _convert_layer(net: Network, index: int, training: bool) -> nn.Module:
    match layer := net.layers[index]:
        case Convolutional():
            return _Convolution(layer, training)
        case Route():
            return _Route(layer)
        case MaxPool() if not (layer.options.maxpool_depth or layer.options.antialiasing):
            return _MaxPool(layer, net.shapes[layer.sources[0]], net.shapes[index])
        case Shortcut() if layer.is_simple_sum and len({net.shapes[i] for i in layer.sources}) == 1:
            return _Sum(layer)
        case Upsample() if layer.options.stride > 0 and layer.options.scale == 1:
            return nn.Upsample(scale_factor=layer.options.stride)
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


class _Sum(nn.Module):
    def __init__(self, layer: Shortcut) -> None:
        super().__init__()
        self.activation = layer.options.activation

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return activate(x + other, self.activation)


class _MaxPool(nn.Module):
    def __init__(self, layer: MaxPool, before: Shape, after: Shape) -> None:
        super().__init__()
        size, stride, first = layer.size, layer.options.window_stride, layer.padding // 2
        sides = zip(before[1:], stride, after[1:], strict=True)
        # PyTorch's own padding is symmetric. It saves a copy, if it gives the right output size.
        fits = all((side + 2 * first - size) // step + 1 == out for side, step, out in sides)
        is_symmetric = fits and first <= size // 2
        self.pool = nn.MaxPool2d(size, stride, first if is_symmetric else 0)
        self.padding = None if is_symmetric else (first, layer.padding - first) * 2

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(F.pad(x, self.padding, value=-torch.inf) if self.padding else x)
