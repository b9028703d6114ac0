"""Making the cfg and the packed weights of an int8 model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from dusknet.formats.cfg import CfgText
from dusknet.formats.model_file import ModelFile
from dusknet.formats.packed import serialize_packed
from dusknet.graph.compile import Target
from dusknet.kernels.specs import Quantization
from dusknet.log import log
from dusknet.model.layers.base import INPUT, Layer
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.dropout import Dropout
from dusknet.model.layers.empty import Empty
from dusknet.model.layers.maxpool import MaxPool
from dusknet.model.layers.route import Route
from dusknet.model.layers.upsample import Upsample
from dusknet.model.loading import copy_network
from dusknet.model.network import Network
from dusknet.model.weights_io import pack_records
from dusknet.project.quantize.calibration import Statistics, choose_quantization, measure_outputs
from dusknet.project.quantize.selection import choose_blocks, list_candidates
from dusknet.project.quantize.sensitivity import estimate_errors

_SENSITIVITY_IMAGES = 8

Quantizations = Mapping[int, Quantization]
"""By layer: how a convolution quantises its input, or a shortcut its residual."""


def convert_to_int8(net: Network, contents: ModelFile, inputs: Iterable[Tensor]) -> ModelFile:
    """Return the contents of the int8 model. Each of `inputs` is a batch of one image."""
    net = _copy_for_still_images(net, contents.cfg)
    blocks = list_candidates(net)
    input_layers = {index: net.layers[index].sources[-1] for block in blocks for index in block}
    remaining = iter(inputs)
    first = list(islice(remaining, _SENSITIVITY_IMAGES))
    target = Target(torch.device("cpu"), torch.float32, contents.xnor_padding)
    # A layer that computes logits gets its rare, large inputs where the objects are. Clipping those
    # would cost little squared error, but would lower the objects' scores.
    unclipped = {x for index, x in input_layers.items() if _computes_logits(net.layers[index])}
    statistics = {x: Statistics(net.shapes[x], x not in unclipped) for x in input_layers.values()}
    measure_outputs(net, target, statistics, chain(first, remaining))
    quantizations = _choose_quantizations(net, input_layers, statistics)

    all_int8, _ = _build_int8_network(net, contents.cfg, quantizations, statistics)
    errors = estimate_errors(net, {index: all_int8.layers[index] for index in quantizations}, first)
    blocks = choose_blocks(net, blocks, errors)
    log.info(f"{len(blocks)} of the {len(net.convolutions)} convolutions become int8")
    chosen = {index: quantizations[index] for block in blocks for index in block}
    int8_net, cfg = _build_int8_network(net, contents.cfg, chosen, statistics)
    weights = serialize_packed(pack_records(int8_net.layers), net.seen)
    return replace(contents, cfg=cfg, weights=weights)


def _choose_quantizations(
    net: Network, input_layers: Mapping[int, int], statistics: Mapping[int, Statistics]
) -> Quantizations:
    """Choose each int8 layer's scale and zero point.

    `input_layers` maps each int8 layer to the layer whose output it quantises.
    Outputs that are joined by routes, pools and upsampling share a scale, so they can stay bytes.
    So do the first layers of a head's branches, so that a GPU can run them as one.
    """
    groups = DisjointSet(net.shapes)
    for index, layer in enumerate(net.layers):
        if isinstance(layer, Route | MaxPool | Upsample | Dropout | Empty):
            for source in layer.sources:
                groups.merge(index, source)
    for siblings in _find_siblings(net):
        for index in siblings:
            groups.merge(index, siblings[0])
    by_source: dict[int, Quantization] = {}
    for group in groups.subsets():
        if measured := [statistics[index] for index in group if index in statistics]:
            by_source |= dict.fromkeys(group, choose_quantization(measured))
    return {index: by_source[source] for index, source in input_layers.items()}


def _find_siblings(net: Network) -> Iterable[list[int]]:
    """Group the convolutions with one input, geometry and activation that each feed another."""
    siblings = defaultdict(list)
    for index, layer in net.convolutions.items():
        (source,) = layer.sources
        if source != INPUT and isinstance(route := net.layers[source], Route):
            source = route.sources[0] if route.options.groups == len(route.sources) == 1 else source
        if index + 1 in net.convolutions:
            siblings[source, layer.options.size, layer.geometry, layer.activation].append(index)
    return siblings.values()


def _computes_logits(layer: Layer) -> bool:
    is_plain = isinstance(layer, Convolutional) and layer.norm is None
    return is_plain and layer.activation in ("linear", "logistic")


@torch.no_grad()
def _build_int8_network(
    net: Network, cfg: str, quantizations: Quantizations, statistics: Mapping[int, Statistics]
) -> tuple[Network, str]:
    """Return a copy of `net` with these quantizations, and its cfg."""
    text = CfgText(cfg)
    for index, (scale, zero_point) in quantizations.items():
        text.set(net.layers[index].section, int8_scale=scale, int8_zero_point=zero_point or None)
    int8_net = _copy_for_still_images(net, str(text))
    for index in quantizations:
        if isinstance(layer := int8_net.layers[index], Convolutional):
            _correct_bias(layer, statistics[layer.sources[0]].channel_means)
    return int8_net, str(text)


def _copy_for_still_images(net: Network, cfg: str) -> Network:
    copy = copy_network(net, cfg)
    copy.set_time_steps(1)
    return copy


def _correct_bias(layer: Convolutional, input_mean: Tensor) -> None:
    """Cancel the shift that rounding the weights gives each filter's mean output."""
    rounding_errors = (layer.get_effective_weight() - layer.weight).sum((2, 3))
    shift = (
        rounding_errors[:, 0] * input_mean if layer.is_depthwise else rounding_errors @ input_mean
    )
    if layer.norm is None:
        layer.bias.sub_(shift)
    else:
        layer.norm.mean.add_(shift)
