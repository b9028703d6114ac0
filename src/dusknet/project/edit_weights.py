"""Edits to a network's weights."""

from collections.abc import Callable, Iterator

import torch

from dusknet.errors import DusknetError
from dusknet.model.layers.activation import ActivationLayer
from dusknet.model.layers.avgpool import AvgPool
from dusknet.model.layers.base import Layer
from dusknet.model.layers.connected import Connected
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.crop import Crop
from dusknet.model.layers.dropout import Dropout
from dusknet.model.layers.empty import Empty
from dusknet.model.layers.l2norm import L2Norm
from dusknet.model.layers.local_avgpool import LocalAvgPool
from dusknet.model.layers.logistic import Logistic
from dusknet.model.layers.maxpool import MaxPool
from dusknet.model.layers.route import Route
from dusknet.model.layers.upsample import Upsample
from dusknet.model.layers.weighted import Normalization, WeightedLayer
from dusknet.model.network import Network
from dusknet.ops.batch_norm import EPSILON


@torch.no_grad()
def reset_batch_norm(net: Network) -> None:
    """Fold it into the weights, and leave one that changes nothing."""
    for layer, norm in _normalized(net):
        gain = norm.scale * (norm.variance + EPSILON).rsqrt()
        layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.dim() - 1)))
        layer.bias.sub_(gain * norm.mean)
        _make_neutral(norm)


def remove_batch_norm(net: Network) -> None:
    reset_batch_norm(net)
    for layer, _ in list(_normalized(net)):
        layer.norm = None


@torch.no_grad()
def add_batch_norm(net: Network) -> None:
    for layer in net.layers:
        if isinstance(layer, Convolutional | Connected) and layer.norm is None:
            layer.norm = Normalization(len(layer.bias))
            _make_neutral(layer.norm)


@torch.no_grad()
def swap_red_and_blue(net: Network) -> None:
    weight = _first_convolution(net, _commutes_with_channel_swap).weight
    weight.copy_(weight.flip(1))


@torch.no_grad()
def rescale_input(net: Network) -> None:
    """A network for inputs x from -1 to 1 becomes one for (x + 1) / 2."""
    layer = _first_convolution(net, _commutes_with_rescaling)
    if layer.options.xnor:
        raise layer.section.error("takes only its input's signs, so it cannot be rescaled", "xnor")
    surplus = layer.effective_weight().sum((1, 2, 3))
    layer.weight.mul_(2)
    if layer.norm is None:
        layer.bias.sub_(surplus)
    else:
        layer.norm.mean.add_(surplus)


def _normalized(net: Network) -> Iterator[tuple[WeightedLayer, Normalization]]:
    for layer in net.modules():
        if isinstance(layer, WeightedLayer) and layer.norm is not None:
            yield layer, layer.norm


def _make_neutral(norm: Normalization) -> None:
    norm.scale.fill_(1)
    norm.mean.zero_()
    norm.variance.fill_(1 - EPSILON)


def _commutes_with_rescaling(layer: Layer) -> bool:
    """Whether 2x - 1 may as well be taken of the layer's output as of its input."""
    match layer:
        case ActivationLayer():
            return layer.options.activation == "linear"
        case MaxPool():
            return not layer.options.antialiasing  # the blur pads with zeros
        case Upsample():
            return layer.options.stride > 0 and layer.options.scale == 1
    return isinstance(layer, Empty | Dropout | Crop | AvgPool | LocalAvgPool | Route)


def _commutes_with_channel_swap(layer: Layer) -> bool:
    """Whether the layer keeps the channels in their order and treats them all alike."""
    match layer:
        case MaxPool():
            return not layer.options.maxpool_depth
        case Route():
            return len(layer.sources) == layer.options.groups == 1
        case ActivationLayer() | Upsample() | L2Norm() | Logistic():
            return True
    return _commutes_with_rescaling(layer)


def _first_convolution(net: Network, commutes: Callable[[Layer], bool]) -> Convolutional:
    """Find the convolution that can absorb a change to the image.

    The change must reach it intact, so every earlier layer must commute with the change.
    """
    first = next((layer for layer in net.layers if list(layer.parameters())), None)
    if first is None:
        raise DusknetError("has no convolution", net.net_section.path)
    if not isinstance(first, Convolutional) or (first.weight.shape[1], first.options.groups) != (
        3,
        1,
    ):
        raise first.section.error("the first layer with weights must convolve three channels")
    if (
        sum(each.weight is first.weight for each in net.layers if isinstance(each, Convolutional))
        > 1
    ):
        raise first.section.error("a later layer shares these weights, and would change too")
    index = net.layers.index(first)
    for layer in net.layers[:index]:
        if not commutes(layer):
            cause = "alters the image before the first convolution, so no edit of its weights fits"
            raise layer.section.error(f"[{layer.section.name}] {cause}")
    for layer in net.layers[index + 1 :]:
        if min(layer.sources) < index:
            raise layer.section.error(
                "reads the image past the first convolution, and would change"
            )
    return first
