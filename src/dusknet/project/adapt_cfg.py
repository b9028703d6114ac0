"""Adapting a template cfg, and its weights, to another data set."""

import math
from itertools import accumulate

import numpy as np
import torch

from dusknet.errors import DusknetError
from dusknet.formats.cfg import CfgText
from dusknet.formats.labels import Truth
from dusknet.metrics.anchors import fit_anchors
from dusknet.model.layers.base import WeightsLayout
from dusknet.model.layers.connected import Connected
from dusknet.model.layers.detection import Detection
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.model.layers.yolo import Yolo
from dusknet.model.network import Network

_EPOCHS, _MIN_ITERATIONS, _MIN_ITERATIONS_PER_CLASS = 300, 2000, 500
_DEFAULT_BATCH, _DEFAULT_SUBDIVISIONS = 64, 16


def set_schedule(cfg: CfgText, net: Network, images: int, classes: int) -> int:
    """Fit the batch size and learning-rate schedule to the data set. Return `max_batches`."""
    s, section = net.settings, net.net_section
    batch = _DEFAULT_BATCH if s.batch == 1 else s.batch
    if s.batch == 1:  # Darknet's cfg files often ship with batch=1, for inference.
        cfg.set(section, batch=batch, subdivisions=_DEFAULT_SUBDIVISIONS)
    by_classes = _MIN_ITERATIONS_PER_CLASS * classes if net.heads else 0
    hundreds = math.ceil(max(_EPOCHS * images / batch, _MIN_ITERATIONS, by_classes) / 100)
    cfg.set(section, max_batches=100 * hundreds, burn_in=min(s.burn_in, 10 * hundreds) or None)
    if s.policy == "steps":
        cfg.set(section, steps=f"{80 * hundreds},{90 * hundreds}", scales="0.1,0.1")
    return 100 * hundreds


def adapt_detector(cfg: CfgText, net: Network, classes: int, truth: Truth, seed: int) -> None:
    """Set each head's `classes`, `anchors` and `mask`, and resize the layer that feeds it."""
    anchors, masks = {}, _reassign_masks(net)
    for index, head in net.heads.items():
        o = head.options
        cfg.set(head.section, classes=classes, counters_per_class=None, tree=None, map=None)
        if isinstance(head, Detection):
            outputs = head.options.side**2 * (classes + 5 * o.num)
        else:
            box_channels = head.box_entries + 1
            head_anchors = net.shapes[index].channels // (o.classes + box_channels)
            outputs = head_anchors * (classes + box_channels)
            num = sum(map(len, masks.values())) or o.num
            if index in masks:
                cfg.set(head.section, num=num, mask=",".join(map(str, masks[index])))
            if num not in anchors:
                rng = np.random.default_rng(seed)
                anchors[num], _ = fit_anchors(truth[:, 2:4].astype(float), num, rng)
            size = net.settings.height, net.settings.width
            scaled = anchors[num] * head.get_anchor_units(net.shapes[index], size)
            cfg.set(head.section, anchors=", ".join(f"{w:.4g},{h:.4g}" for w, h in scaled))
        _set_outputs(cfg, net, index, outputs)


def adapt_classifier(cfg: CfgText, net: Network, classes: int) -> None:
    _set_outputs(cfg, net, len(net.layers), classes)
    for layer in net.layers:
        if isinstance(layer, Softmax):
            cfg.set(layer.section, tree=None)


@torch.no_grad()
def copy_matching_weights(old: Network, new: Network) -> list[int]:
    """Copy each layer's weights if the shapes match. Return the indices of the layers skipped."""
    mismatched = []
    for index, layers in enumerate(zip(old.layers, new.layers, strict=True)):
        pairs = list(zip(*(layer.list_stored(WeightsLayout()) for layer in layers), strict=True))
        if all(source.shape == target.shape for source, target in pairs):
            for source, target in pairs:
                target.copy_(source)
        else:
            mismatched.append(index)
    return mismatched


def _reassign_masks(net: Network) -> dict[int, range]:
    """Map each head's layer index to a new `mask=`. Return {} if every anchor is in a mask."""
    # A box that best fits an anchor in no mask would never be trained on.
    if not net.find_unused_anchors():
        return {}
    masks = {i: head.mask.tolist() for i, head in net.heads.items() if isinstance(head, Yolo)}
    order = sorted(masks, key=masks.__getitem__)
    ends = accumulate(len(masks[index]) for index in order)
    return {i: range(end - len(masks[i]), end) for i, end in zip(order, ends, strict=True)}


def _set_outputs(cfg: CfgText, net: Network, before: int, count: int) -> None:
    for layer in reversed(net.layers[:before]):
        if isinstance(layer, WeightedLayer):
            key = "output" if isinstance(layer, Connected) else "filters"
            cfg.set(layer.section, **{key: count})
            return
    raise DusknetError("has no layer whose outputs could be set", net.net_section.path)
