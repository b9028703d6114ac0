"""Adapting a template cfg, and its weights, to another data set."""

import math
from collections import Counter
from collections.abc import Container
from itertools import accumulate

import numpy as np
import torch

from dusknet.errors import DusknetError
from dusknet.formats.cfg import CfgText, Section, parse_cfg
from dusknet.formats.labels import Truth
from dusknet.formats.model_file import is_model_file, read_model_file
from dusknet.formats.reading import read_text
from dusknet.log import silence_log
from dusknet.metrics.anchors import fit_anchors
from dusknet.model.head_filters import find_head_filters
from dusknet.model.layers.base import Layer, WeightsLayout
from dusknet.model.layers.connected import Connected
from dusknet.model.layers.detection import Detection
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.model.layers.yolo import Yolo
from dusknet.model.network import Network
from dusknet.model.settings import Settings, read_settings

_EPOCHS, _MIN_ITERATIONS, _MIN_ITERATIONS_PER_CLASS = 300, 2000, 500
_DEFAULT_BATCH, _DEFAULT_SUBDIVISIONS = 64, 16
# The networks with a pretrained backbone need fewer (epochs, iterations at the least).
_ALIGNED_LENGTH, _PRETRAINED_CLASSIFIER_LENGTH = (80, 1000), (45, 300)
_MAX_ITERATIONS = 100_000
_ALIGNED_DEFAULT_BATCH = 16
_FINE_TUNING_BURN_IN = 100
# A cfg's own rate is meant for random weights. At its rate of 0.001, the trained yolo-fastest lost
# all of its mAP within 30 iterations of 8 images, and at 0.0001 it lost none.
_MAX_DETECTOR_RATE, _MAX_CLASSIFIER_RATE = 0.0001, 0.001

Row = tuple[WeightedLayer, int]
"""One output of a layer: a convolution's filter, or a row of a connected layer's weights."""


def open_cfg(net: Network) -> CfgText:
    """Read the network's cfg for editing, from its cfg file or its model file."""
    path = net.net_section.path
    return CfgText(read_model_file(path).cfg if is_model_file(path) else read_text(path))


def choose_batch(net: Network) -> int:
    """Return the cfg's batch, unless it is the 1 that Darknet's cfg files have for inference."""
    if net.settings.batch > 1:
        return net.settings.batch
    return _ALIGNED_DEFAULT_BATCH if is_task_aligned(net) else _DEFAULT_BATCH


def set_size(cfg: CfgText, net: Network, size: tuple[int, int]) -> None:
    """Set the input's (width, height). A classifier's crops keep their proportion to it."""
    s, section = net.settings, net.net_section
    cfg.set(section, width=size[0], height=size[1])
    for key, crop in ("min_crop", s.min_crop), ("max_crop", s.max_crop):
        cfg.set(section, **{key: crop and crop * size[0] // s.width})


def set_schedule(
    cfg: CfgText,
    net: Network,
    images: int,
    classes: int,
    batch: int | None = None,
    *,
    fine_tuning: bool = False,
) -> int:
    """Fit the batch size and learning-rate schedule to the data set. Return `max_batches`."""
    s, section, aligned = net.settings, net.net_section, is_task_aligned(net)
    batch = batch or choose_batch(net)
    if batch != s.batch:
        is_darknets = s.batch == 1 and not aligned
        cfg.set(section, batch=batch, subdivisions=_DEFAULT_SUBDIVISIONS if is_darknets else 1)
    if aligned or (s.pretrained and not net.heads):
        epochs, least = _ALIGNED_LENGTH if aligned else _PRETRAINED_CLASSIFIER_LENGTH
        if aligned and s.pretrained and not fine_tuning:  # A larger preset gains from a longer run.
            least = max(least, s.max_batches)
        wanted = min(epochs * images / batch, _MAX_ITERATIONS)
        hundreds = math.ceil(max(wanted, least, 2 * s.burn_in) / 100)
        if fine_tuning:  # A short run leaves a short warm-up in its model's cfg.
            cfg.set(section, burn_in=max(s.burn_in, _FINE_TUNING_BURN_IN))
    else:
        by_classes = _MIN_ITERATIONS_PER_CLASS * classes if net.heads else 0
        hundreds = math.ceil(max(_EPOCHS * images / batch, _MIN_ITERATIONS, by_classes) / 100)
        if fine_tuning:
            rate = min(s.learning_rate, _MAX_DETECTOR_RATE if net.heads else _MAX_CLASSIFIER_RATE)
            cfg.set(section, learning_rate=rate, burn_in=_FINE_TUNING_BURN_IN)
        else:
            cfg.set(section, burn_in=min(s.burn_in, 10 * hundreds) or None)
    _set_length(cfg, section, s, 100 * hundreds)
    return 100 * hundreds


def rescale_schedule(text: str, iterations: int) -> str:
    """Return the cfg with a schedule of this length, of which warm-up takes at most a tenth."""
    cfg = CfgText(text)
    with silence_log():
        settings = read_settings(section := parse_cfg(text, "")[0])
    cfg.set(section, burn_in=min(settings.burn_in, iterations // 10) or None)
    _set_length(cfg, section, settings, iterations)
    return str(cfg)


def set_classes(cfg: CfgText, net: Network, classes: int) -> None:
    """Set the number of classes, and resize the layers that compute the class scores."""
    for index, head in net.heads.items():
        o = head.options
        cfg.set(head.section, classes=classes, counters_per_class=None, tree=None, map=None)
        if isinstance(head, Detection):
            last = _find_last_weighted(net, index)
            _set_outputs(cfg, last, head.options.side**2 * (classes + 5 * o.num))
            continue
        rows, entries = find_output_rows(net, index), head.box_entries + 1 + o.classes
        # Each anchor's last entry is a class, so these are the layers of the class branch.
        for layer, anchors in Counter(layer for layer, _ in rows[entries - 1 :: entries]).items():
            _set_outputs(cfg, layer, len(layer.bias) + anchors * (classes - o.classes))
    if not net.heads:
        _set_outputs(cfg, _find_last_weighted(net, len(net.layers)), classes)
        for softmax in (layer for layer in net.layers if isinstance(layer, Softmax)):
            cfg.set(softmax.section, tree=None)


def refit_anchors(cfg: CfgText, net: Network, truth: Truth, seed: int) -> None:
    """Fit each head's `anchors` to the boxes, and give every anchor a place in a `mask`."""
    if is_task_aligned(net):  # It assigns boxes to cells without regard to the anchors.
        return
    anchors, masks = {}, _reassign_masks(net)
    for index, head in net.heads.items():
        if isinstance(head, Detection):
            continue
        num = sum(map(len, masks.values())) or head.options.num
        if index in masks:
            cfg.set(head.section, num=num, mask=",".join(map(str, masks[index])))
        if num not in anchors:
            rng = np.random.default_rng(seed)
            anchors[num], _ = fit_anchors(truth[:, 2:4].astype(float), num, rng)
        size = net.settings.height, net.settings.width
        scaled = anchors[num] * head.get_anchor_units(net.shapes[index], size)
        cfg.set(head.section, anchors=", ".join(f"{w:.4g},{h:.4g}" for w, h in scaled))


def remove_unused_anchors(cfg: CfgText, net: Network) -> None:
    """Remove the anchors that are in no `mask`. Every head still predicts from the same anchors."""
    # A box that best fits an anchor in no mask would never be trained on.
    if not net.find_unused_anchors():
        return
    heads = [head for head in net.heads.values() if isinstance(head, Yolo)]
    used = sorted({number for head in heads for number in head.mask.tolist()})
    for head in heads:
        kept = [each for number, each in enumerate(head.anchors.tolist()) if number in used]
        anchors = ", ".join(f"{w:g},{h:g}" for w, h in kept)
        mask = ",".join(str(used.index(number)) for number in head.mask.tolist())
        cfg.set(head.section, anchors=anchors, num=len(kept), mask=mask)


def build_checked(cfg: CfgText, template: Network) -> Network:
    """Build the cfg that was adapted from `template`, and check that it can be trained."""
    path = template.net_section.path
    with silence_log():
        try:
            net = Network(parse_cfg(str(cfg), path), template.dialect)
            net.check_trainable()
        except DusknetError as error:
            detail = str(error).removeprefix(f"{path}:")
            cause = f"cannot be trained on these classes; near line {detail}"
            raise DusknetError(cause, path) from None
    return net


@torch.no_grad()
def copy_matching_weights(old: Network, new: Network, skip: Container[Layer] = ()) -> list[int]:
    """Copy each layer's weights if the shapes match. Return the indices of those that do not.

    The layers of `new` that are in `skip` are neither copied nor reported.
    """
    mismatched = []
    for index, layers in enumerate(zip(old.layers, new.layers, strict=True)):
        if layers[1] in skip:
            continue
        pairs = list(zip(*(layer.list_stored(WeightsLayout()) for layer in layers), strict=True))
        if all(source.shape == target.shape for source, target in pairs):
            for source, target in pairs:
                target.copy_(source)
        else:
            mismatched.append(index)
    return mismatched


def find_output_rows(net: Network, index: int) -> list[Row]:
    """Return the row behind each input of head `index`, or each class if `index` is no head."""
    if index in net.heads and (filters := find_head_filters(net.layers, index)):
        return [*filters]
    layer = _find_last_weighted(net, index)
    return [(layer, row) for row in range(len(layer.bias))]


def is_task_aligned(net: Network) -> bool:
    return any(isinstance(head, Yolo) and head.task_aligned for head in net.heads.values())


def _set_length(cfg: CfgText, section: Section, settings: Settings, iterations: int) -> None:
    cfg.set(section, max_batches=iterations)
    if settings.policy == "steps":
        cfg.set(section, steps=f"{8 * iterations // 10},{9 * iterations // 10}", scales="0.1,0.1")


def _reassign_masks(net: Network) -> dict[int, range]:
    """Map each head's layer index to a new `mask=`. Return {} if every anchor is in a mask."""
    # A box that best fits an anchor in no mask would never be trained on.
    if not net.find_unused_anchors():
        return {}
    masks = {i: head.mask.tolist() for i, head in net.heads.items() if isinstance(head, Yolo)}
    order = sorted(masks, key=masks.__getitem__)
    ends = accumulate(len(masks[index]) for index in order)
    return {i: range(end - len(masks[i]), end) for i, end in zip(order, ends, strict=True)}


def _find_last_weighted(net: Network, before: int) -> WeightedLayer:
    for layer in reversed(net.layers[:before]):
        if isinstance(layer, WeightedLayer):
            return layer
    raise DusknetError("has no layer whose outputs could be set", net.net_section.path)


def _set_outputs(cfg: CfgText, layer: WeightedLayer, count: int) -> None:
    cfg.set(layer.section, **{"output" if isinstance(layer, Connected) else "filters": count})
