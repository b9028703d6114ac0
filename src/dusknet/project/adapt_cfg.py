"""A cfg, and its weights, made over for another set of classes."""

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

_EPOCHS, _FEWEST_ITERATIONS, _FEWEST_A_CLASS = 300, 2000, 500
_USUAL_BATCH, _USUAL_SUBDIVISIONS = 64, 16


def set_schedule(cfg: CfgText, net: Network, images: int, classes: int) -> int:
    """Returns `max_batches`."""
    s, section = net.settings, net.net_section
    batch = _USUAL_BATCH if s.batch == 1 else s.batch
    if s.batch == 1:  # the cfg was left set for testing
        cfg.set(section, batch=batch, subdivisions=_USUAL_SUBDIVISIONS)
    by_classes = _FEWEST_A_CLASS * classes if net.heads else 0
    hundreds = math.ceil(max(_EPOCHS * images / batch, _FEWEST_ITERATIONS, by_classes) / 100)
    cfg.set(section, max_batches=100 * hundreds, burn_in=min(s.burn_in, 10 * hundreds) or None)
    if s.policy == "steps":
        cfg.set(section, steps=f"{80 * hundreds},{90 * hundreds}", scales="0.1,0.1")
    return 100 * hundreds


def fit_detector(cfg: CfgText, net: Network, classes: int, truth: Truth, seed: int) -> None:
    anchors, masks = {}, _covering_masks(net)
    for index, head in net.heads.items():
        o = head.options
        cfg.set(head.section, classes=classes, counters_per_class=None, tree=None, map=None)
        if isinstance(head, Detection):
            outputs = head.options.side**2 * (classes + 5 * o.num)
        else:
            others = head.box_entries + 1
            outputs = net.shapes[index].channels // (o.classes + others) * (classes + others)
            num = sum(map(len, masks.values())) or o.num
            if index in masks:
                cfg.set(head.section, num=num, mask=",".join(map(str, masks[index])))
            if num not in anchors:
                anchors[num], _ = fit_anchors(
                    truth[:, 2:4].astype(float), num, np.random.default_rng(seed)
                )
            size = net.settings.height, net.settings.width
            scaled = anchors[num] * head.anchor_units(net.shapes[index], size)
            cfg.set(head.section, anchors=", ".join(f"{w:.4g},{h:.4g}" for w, h in scaled))
        _set_outputs(cfg, net, index, outputs)


def fit_classifier(cfg: CfgText, net: Network, classes: int) -> None:
    _set_outputs(cfg, net, len(net.layers), classes)
    for layer in net.layers:
        if isinstance(layer, Softmax):
            cfg.set(layer.section, tree=None)


@torch.no_grad()
def carry_over(old: Network, new: Network) -> list[int]:
    """Copy the weights of each layer whose shapes are unchanged. Returns the other layers."""
    fresh = []
    for index, layers in enumerate(zip(old.layers, new.layers, strict=True)):
        pairs = list(zip(*(layer.stored(WeightsLayout()) for layer in layers), strict=True))
        if all(source.shape == target.shape for source, target in pairs):
            for source, target in pairs:
                target.copy_(source)
        else:
            fresh.append(index)
    return fresh


def _covering_masks(net: Network) -> dict[int, range]:
    """New masks, if some anchor is in none: the boxes that fit it best would not be trained on."""
    if not net.idle_anchors():
        return {}
    masks = {i: head.mask.tolist() for i, head in net.heads.items() if isinstance(head, Yolo)}
    order = sorted(masks, key=masks.__getitem__)
    ends = accumulate(len(masks[index]) for index in order)
    return {i: range(end - len(masks[i]), end) for i, end in zip(order, ends, strict=True)}


def _set_outputs(cfg: CfgText, net: Network, before: int, count: int) -> None:
    for layer in reversed(net.layers[:before]):
        if isinstance(layer, WeightedLayer):
            cfg.set(
                layer.section, **{"output" if isinstance(layer, Connected) else "filters": count}
            )
            return
    raise DusknetError("has no layer whose outputs could be set", net.net_section.path)
