"""The delta of a [yolo] layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.kernels.backend import use_triton
from dusknet.log import warn_once
from dusknet.ops.boxes import area, giou, iou
from dusknet.ops.grid import Grid
from dusknet.ops.losses.assign import (
    Assignments,
    find_best_truths,
    focal_class_delta,
    mask_truths,
    one_hot,
    pick,
)
from dusknet.ops.losses.iou import iou_delta

_CONFIDENT_CLASS = 0.25


@dataclass(frozen=True, kw_only=True)
class YoloRules:
    """The cfg options and dialect choices that shape the delta."""

    scale_x_y: float
    new_coords: bool
    ignore_thresh: float
    truth_thresh: float
    iou_loss: str
    iou_normalizer: float
    obj_normalizer: float
    cls_normalizer: float
    label_smooth_eps: float
    max_delta: float
    objectness_smooth: bool
    focal_loss: bool
    ignore_needs_class: bool
    colliding_boxes_add: bool
    average_boxes: bool
    """Divide a slot's box delta by the number of its true classes."""


def yolo_outputs(logits: Tensor, scale_x_y: float, new_coords: bool) -> Tensor:
    """Activate slots. Under `new_coords` the convolution before has applied the sigmoid."""
    outputs = to_full_precision(logits)
    pair = torch.arange(logits.shape[-1], device=logits.device) // 2  # 0: the centre; 1: the size
    if not new_coords:
        outputs = outputs.where(pair == 1, outputs.sigmoid())
    if scale_x_y == 1:
        return outputs
    stretch = (pair == 0).to(outputs.dtype) * (scale_x_y - 1)
    return torch.addcmul(-stretch / 2, outputs, 1 + stretch)


def yolo_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
) -> tuple[Tensor, Tensor]:
    """`matches` is (N, truths, anchors): which anchors of its cell each truth claims.

    Returns the delta and four sums: of the box deltas squared, of the other deltas squared, of
    1 - IoU over the claims, and of the claims.
    """
    if use_triton(logits.device):
        if rules.truth_thresh >= 1:
            from dusknet.kernels.triton.yolo_delta import yolo_delta as fused

            options = asdict(rules)
            del options["truth_thresh"]
            return fused(logits, truth, matches, grid.anchors, class_weights, **options)
        warn_once("a [yolo] layer with truth_thresh below 1 takes its loss in plain PyTorch")
    return _plain_delta(logits, truth, matches, grid, class_weights, rules)


def _plain_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
) -> tuple[Tensor, Tensor]:
    outputs = yolo_outputs(grid.to_slots(logits), rules.scale_x_y, rules.new_coords)
    boxes = grid.decode(outputs, rules.new_coords)
    box_delta = partial(_box_deltas, outputs, boxes, grid, class_weights, rules)
    box, rest, claims = slot_deltas(
        outputs, boxes, truth, matches, grid, class_weights, rules, box_delta
    )
    fit = (giou if rules.iou_loss == "giou" else iou)(pick(boxes, claims.slot), claims.truth)
    misfit = torch.where(claims.valid, 1 - fit, 0)
    sums = box.square().sum(), rest.square().sum(), misfit.sum(), claims.valid.float().sum()
    return grid.from_slots(torch.cat([box, rest], -1)), torch.stack(sums)


def slot_deltas(
    outputs: Tensor,
    boxes: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    box_delta: Callable[[Assignments], Tensor],
) -> tuple[Tensor, Tensor, Assignments]:
    """The deltas of each slot's box, those of its other entries, and the claims made by shape."""
    real = mask_truths(truth, len(class_weights))
    best_iou, best_truth = find_best_truths(boxes, truth, real)

    # A truth claims the anchors of its own cell that match its shape ...
    claims = by_shape = Assignments(
        slot=grid.home_slots(truth).flatten(1),
        truth=truth[:, :, None].expand(*matches.shape, 5).flatten(1, 2),
        valid=(matches & real[..., None]).flatten(1),
        slots=grid.slots,
    )
    # ... and before those, any prediction that already overlaps it by more than truth_thresh.
    close = best_iou > rules.truth_thresh
    if rules.truth_thresh < 1:
        every_slot = torch.arange(grid.slots, device=outputs.device).expand_as(close)
        claims = Assignments(every_slot, best_truth, close, grid.slots).then(by_shape)

    classes = _class_deltas(outputs[..., 5:], claims, class_weights, rules)
    if rules.truth_thresh < 1 and rules.objectness_smooth:
        own = one_hot(best_truth[..., 4].long(), len(class_weights)) & close[..., None]
        own &= _claimed_classes(by_shape, by_shape.valid, len(class_weights)).logical_not()
        smooth = class_weights * (best_iou.square()[..., None] - outputs[..., 5:])
        classes = torch.where(own, smooth, classes)
    box = box_delta(claims)
    if rules.average_boxes:
        box /= (classes > 0).sum(-1, keepdim=True).clamp(min=1)
    objectness = _objectness_deltas(outputs, best_iou, close, by_shape, class_weights, rules)
    return box, torch.cat([objectness[..., None], classes], -1), by_shape


def _box_deltas(
    outputs: Tensor,
    boxes: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    claims: Assignments,
) -> Tensor:
    output = pick(outputs[..., :4], claims.slot)
    gain = rules.iou_normalizer * class_weights[claims.kind][..., None]
    if rules.iou_loss == "mse":
        error = grid.encode(claims.truth, claims.slot, rules.new_coords) - output
        delta = gain * (2 - area(claims.truth[..., 2:4]))[..., None] * error
    else:
        delta = iou_delta(pick(boxes, claims.slot), claims.truth, rules.iou_loss)
        if not rules.new_coords:
            delta[..., 2:] *= output[..., 2:].exp()
        delta = (gain * delta).nan_to_num(0, 0, 0).clamp(-rules.max_delta, rules.max_delta)
    return claims.sum_by_slot(delta, claims.valid if rules.colliding_boxes_add else claims.last())


def _class_deltas(
    scores: Tensor, claims: Assignments, class_weights: Tensor, rules: YoloRules
) -> Tensor:
    """A slot's first claim sets the delta of every class. A later one changes only its own."""
    classes, first = len(class_weights), claims.first()
    own = one_hot(claims.kind, classes)
    no, yes = rules.label_smooth_eps / 2, 1 - rules.label_smooth_eps / 2
    claimed_scores = pick(scores, claims.slot)
    if rules.focal_loss:
        opening = focal_class_delta(claimed_scores, own)
    else:
        own_delta = (yes - claimed_scores) * class_weights * rules.cls_normalizer
        opening = torch.where(own, own_delta, no - claimed_scores)
    joined = _claimed_classes(claims, claims.valid & ~first, classes)
    return torch.where(joined, (yes - scores) * class_weights, claims.sum_by_slot(opening, first))


def _claimed_classes(claims: Assignments, chosen: Tensor, classes: int) -> Tensor:
    return claims.sum_by_slot(one_hot(claims.kind, classes).float(), chosen) > 0


def _objectness_deltas(
    outputs: Tensor,
    best_iou: Tensor,
    close: Tensor,
    by_shape: Assignments,
    class_weights: Tensor,
    rules: YoloRules,
) -> Tensor:
    objectness = outputs[..., 4]
    spared = best_iou > rules.ignore_thresh
    if rules.ignore_needs_class:
        spared &= outputs[..., 5:].amax(-1) > _CONFIDENT_CLASS
    if rules.objectness_smooth:  # claims by shape do not count: Darknet's own oddity
        goal = torch.where(close, best_iou.square(), torch.where(spared, best_iou, 0))
        return rules.obj_normalizer * (goal - objectness)

    delta = torch.where(close, 1 - objectness, torch.where(spared, 0, -objectness))
    weight = by_shape.sum_by_slot(class_weights[by_shape.kind][..., None], by_shape.last())[..., 0]
    return rules.obj_normalizer * torch.where(weight > 0, weight * (1 - objectness), delta)
