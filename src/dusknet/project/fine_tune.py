"""Adapting a trained network to other classes, so that fine-tuning starts from what it knows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dusknet.formats.cfg import CfgText
from dusknet.formats.weights import Weights
from dusknet.inference.classifier import count_classes
from dusknet.inference.detector import get_head_options
from dusknet.model.layers.detection import Detection
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.model.network import Network
from dusknet.project import adapt_cfg

_CLASS_PRIOR = 0.01

ClassMap = Sequence[int | None]
"""For each new class, its id in the old network, or None if the old network lacks it."""


@dataclass(frozen=True)
class FineTuningStart:
    cfg: CfgText
    """The adapted cfg. Fit its schedule with `adapt_cfg.set_schedule(..., fine_tuning=True)`."""
    weights: Weights
    carried: int
    """The number of classes that kept their weights."""
    redrawn: list[int]
    """The indices of the layers that could not be carried over, and have random weights."""


def prepare_fine_tuning(
    old: Network, old_names: Sequence[str] | None, new_names: Sequence[str]
) -> FineTuningStart:
    """Return a cfg and weights for `new_names` that predict as `old` does on the shared classes.

    Classes are matched by name. Without `old_names` they are matched by position if there are as
    many as before, and otherwise they are all new.
    """
    class_map = _match_classes(old_names, new_names, count_checked_classes(old))
    cfg = adapt_cfg.open_cfg(old)
    adapt_cfg.set_classes(cfg, old, len(new_names))
    adapt_cfg.remove_unused_anchors(cfg, old)
    for layer in old.layers:  # An int8 model trains in floats, and can be quantised again after.
        cfg.set(layer.section, int8_scale=None, int8_zero_point=None)
    new = adapt_cfg.build_checked(cfg, old)

    by_head = [_pair_rows(old, new, index, class_map) for index in old.heads or [len(old.layers)]]
    rows = [pair for pairs in by_head for pair in pairs]
    output_layers = {layer for (layer, _), _ in rows}
    redrawn = adapt_cfg.copy_matching_weights(old, new, skip=output_layers)
    for target, source in rows:
        if source:
            _copy_row(source, target)
        elif not adapt_cfg.is_task_aligned(new):  # A task-aligned head is built with a low prior.
            _set_low_prior(*target)
    carried = sum(each is not None for each in class_map) if all(by_head) else 0
    return FineTuningStart(cfg, new.take_snapshot(), carried, redrawn)


def count_checked_classes(net: Network) -> int:
    """Return `net.classes`, but raise if the network is neither a detector nor a classifier."""
    return get_head_options(net).classes if net.heads else count_classes(net)


def _match_classes(old: Sequence[str] | None, new: Sequence[str], old_count: int) -> ClassMap:
    if old is None:
        return range(old_count) if len(new) == old_count else [None] * len(new)
    if list(old) == list(new):  # Names can repeat: ImageNet has two classes called "crane".
        return range(old_count)
    exact = {name: number for number, name in enumerate(old)}
    caseless = {name.casefold(): number for name, number in exact.items()}
    return [exact.get(name, caseless.get(name.casefold())) for name in new]


def _pair_rows(
    old: Network, new: Network, index: int, class_map: ClassMap
) -> list[tuple[adapt_cfg.Row, adapt_cfg.Row | None]]:
    """Pair each row that feeds layer `index` of `new` with its row in `old`, if it has one.

    The list is empty if the two networks' rows do not correspond.
    """
    sources, targets = (adapt_cfg.find_output_rows(net, index) for net in (old, new))
    channels = _map_channels(old, index, class_map)
    inputs = [[layer.weight.shape[1:] for layer in dict(rows)] for rows in (sources, targets)]
    old_channels = _map_channels(old, index, range(count_checked_classes(old)))
    if (len(sources), len(targets)) != (len(old_channels), len(channels)) or inputs[0] != inputs[1]:
        return []
    return [
        (target, None if channel is None else sources[channel])
        for target, channel in zip(targets, channels, strict=True)
    ]


def _map_channels(old: Network, index: int, class_map: ClassMap) -> list[int | None]:
    """For each input channel of the new head or classifier, return the old one's, or None."""

    def map_classes(first: int) -> list[int | None]:
        return [None if each is None else first + each for each in class_map]

    head = old.heads.get(index)
    if head is None:
        return map_classes(0)
    channels: list[int | None] = []
    classes = head.options.classes
    if isinstance(head, Detection):  # The classes of all cells come first, and then all boxes.
        boxes_start = head.options.side**2 * classes
        for first in range(0, boxes_start, classes):
            channels += map_classes(first)
        return [*channels, *range(boxes_start, math.prod(old.shapes[index]))]
    box_channels = head.box_entries + 1
    for first in range(0, old.shapes[index].channels, box_channels + classes):
        channels += [*range(first, first + box_channels), *map_classes(first + box_channels)]
    return channels


@torch.no_grad()
def _copy_row(source: adapt_cfg.Row, target: adapt_cfg.Row) -> None:
    (old, old_row), (new, new_row) = source, target
    tensors = ([layer.weight, layer.bias, *layer.list_norm_tensors()] for layer in (old, new))
    for old_tensor, new_tensor in zip(*tensors, strict=True):
        new_tensor[new_row] = old_tensor[old_row]


@torch.no_grad()
def _set_low_prior(layer: WeightedLayer, row: int) -> None:
    """Make a new class score low on every input, so that it does not outscore the carried ones."""
    # Batch norm cannot normalise a constant output, and a negative bias would switch a ReLU off.
    if layer.norm is None and layer.activation in ("linear", "logistic"):
        layer.weight[row] = 0
        layer.bias[row] = math.log(_CLASS_PRIOR / (1 - _CLASS_PRIOR))
