"""Tools that truncate, pack and average weights files, or edit a network's weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.packed import RecordKind, write_packed
from dusknet.formats.weights import Weights, read_weights
from dusknet.log import log
from dusknet.model import weights_io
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


def load_editable_weights(net: Network, path: StrPath) -> None:
    """Load weights that cover every layer. Raise for a partial or a packed file."""
    if (layers := net.load_weights(path, partial=True)) < len(net.layers):
        raise DusknetError(f"holds only the first {layers} layers of {net.net_section.path}", path)


def keep_first_layers(net: Network, path: StrPath, count: int) -> Weights:
    """Return the weights of the first `count` layers. Later layers need not match the file."""
    layers, (source, _) = net.layers[:count], read_weights(path)
    if source.records is not None:
        raise DusknetError(weights_io.LOST_BY_PACKING, path)
    layout = weights_io.infer_layout(source, net.layers, net.dialect, path)
    weights_io.fill_layers(layers, source, layout, path)
    if len(source.values) not in weights_io.count_floats(net.layers, layout):
        cfg = net.net_section.path
        log.warning(f"{path} is not of {cfg}; their first {count} layers must be alike")
    is_guessed = weights_io.is_gate_order_guessed(source, layers, net.dialect)
    return weights_io.take_snapshot(layers, net.dialect, 0, is_guessed)


def average_weights(net: Network, paths: Sequence[StrPath]) -> Weights:
    """Return the mean of the files' weights. The count of images seen is the first file's."""
    total, seen = np.zeros(()), []
    for path in paths:
        load_editable_weights(net, path)
        weights = net.take_snapshot()
        total = total + weights.values.astype(np.float64)
        seen.append(weights.seen)
    return replace(weights, values=(total / len(paths)).astype(np.float32), seen=seen[0])


def save_packed(net: Network, path: StrPath) -> None:
    records = weights_io.pack_records(net.layers)
    if all(record.kind == RecordKind.FLOATS for record in records):
        cause = "has no binary or int8 layer, so there is nothing to pack"
        raise DusknetError(cause, net.net_section.path)
    write_packed(path, records, net.seen)


@torch.no_grad()
def reset_batch_norm(net: Network) -> None:
    """Fold each batch norm into its layer's weights, and reset the batch norm to the identity."""
    for layer, norm in _find_batch_norms(net):
        gain = norm.scale * (norm.variance + EPSILON).rsqrt()
        layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.dim() - 1)))
        layer.bias.sub_(gain * norm.mean)
        _make_neutral(norm)


def remove_batch_norm(net: Network) -> None:
    reset_batch_norm(net)
    for layer, _ in list(_find_batch_norms(net)):
        layer.norm = None


@torch.no_grad()
def add_batch_norm(net: Network) -> None:
    for layer in net.layers:
        if isinstance(layer, Convolutional | Connected) and layer.norm is None:
            layer.norm = Normalization(len(layer.bias))
            _make_neutral(layer.norm)


@torch.no_grad()
def swap_red_and_blue(net: Network) -> None:
    weight = _find_first_convolution(net, _commutes_with_channel_swap).weight
    weight.copy_(weight.flip(1))


@torch.no_grad()
def rescale_input(net: Network) -> None:
    """Edit a network that expects inputs in [-1, 1], so that it takes inputs in [0, 1]."""
    layer = _find_first_convolution(net, _commutes_with_rescaling)
    if layer.options.xnor:
        raise layer.section.make_error(
            "takes only its input's signs, so it cannot be rescaled", "xnor"
        )
    weight_sums = layer.get_effective_weight().sum((1, 2, 3))
    layer.weight.mul_(2)
    if layer.norm is None:
        layer.bias.sub_(weight_sums)
    else:
        layer.norm.mean.add_(weight_sums)


def _find_batch_norms(net: Network) -> Iterator[tuple[WeightedLayer, Normalization]]:
    for layer in net.modules():
        if isinstance(layer, WeightedLayer) and layer.norm is not None:
            yield layer, layer.norm


def _make_neutral(norm: Normalization) -> None:
    norm.scale.fill_(1)
    norm.mean.zero_()
    norm.variance.fill_(1 - EPSILON)


def _commutes_with_rescaling(layer: Layer) -> bool:
    """Whether mapping x to 2x - 1 gives the same result before the layer as after it."""
    match layer:
        case ActivationLayer():
            return layer.options.activation == "linear"
        case MaxPool():
            # Antialiasing pads with zeros, and the padding would not be rescaled.
            return not layer.options.antialiasing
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


def _find_first_convolution(net: Network, commutes: Callable[[Layer], bool]) -> Convolutional:
    """Find the first convolution, whose weights can absorb a change to the input image.

    Raise unless every layer before it commutes with that change, as judged by `commutes`.
    """
    first = next((layer for layer in net.layers if list(layer.parameters())), None)
    if first is None:
        raise DusknetError("has no convolution", net.net_section.path)
    if not isinstance(first, Convolutional) or not _takes_three_channels(first):
        raise first.section.make_error("the first layer with weights must convolve three channels")
    if sum(getattr(layer, "weight", None) is first.weight for layer in net.layers) > 1:
        raise first.section.make_error("a later layer shares these weights, and would change too")
    index = net.layers.index(first)
    for layer in net.layers[:index]:
        if not commutes(layer):
            cause = "alters the image before the first convolution, so no edit of its weights fits"
            raise layer.section.make_error(f"[{layer.section.name}] {cause}")
    for layer in net.layers[index + 1 :]:
        if min(layer.sources) < index:
            cause = "reads the image past the first convolution, and would change"
            raise layer.section.make_error(cause)
    return first


def _takes_three_channels(layer: Convolutional) -> bool:
    return layer.weight.shape[1] == 3 and layer.options.groups == 1
