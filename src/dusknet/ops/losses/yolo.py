"""The loss of a [yolo] layer. `compute_deltas` assigns the truths to cells and anchors."""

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
from dusknet.ops.losses import assign
from dusknet.ops.losses.assign import Assignments, one_hot, pick
from dusknet.ops.losses.iou import iou_delta

_CONFIDENT_CLASS = 0.25


@dataclass(frozen=True, kw_only=True)
class YoloRules:
    """The cfg options and dialect rules that affect the loss."""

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
    """Whether to divide an anchor position's box delta by the number of classes assigned to it."""


def yolo_outputs(logits: Tensor, scale_x_y: float, new_coords: bool) -> Tensor:
    """Activate a head's logits. With `new_coords`, the previous layer has applied the sigmoid."""
    outputs = to_full_precision(logits)
    # `pair` is 0 for x and y, 1 for w and h, and higher for the scores.
    pair = torch.arange(logits.shape[-1], device=logits.device) // 2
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
    """Return the delta, and the four values from which the layer computes its reported cost.

    `matches` is (N, truths, anchors) and marks the anchors that each truth is assigned to. The
    first three values are sums: of the squared box deltas, of the squared objectness and class
    deltas, and of each assignment's 1 - IoU. The fourth is the number of assignments.
    """
    if use_triton(logits.device):
        if rules.truth_thresh >= 1:
            from dusknet.kernels.triton.yolo_delta import yolo_delta as fused

            options = asdict(rules)
            del options["truth_thresh"]
            return fused(logits, truth, matches, grid.anchors, class_weights, **options)
        warn_once("a [yolo] layer with truth_thresh below 1 computes its loss in PyTorch")

    outputs = yolo_outputs(grid.to_positions(logits), rules.scale_x_y, rules.new_coords)
    boxes = grid.decode(outputs, rules.new_coords)
    box_delta = partial(_box_deltas, outputs, boxes, grid, class_weights, rules)
    box, rest, assigned = compute_deltas(
        outputs, boxes, truth, matches, grid, class_weights, rules, box_delta
    )
    measure = giou if rules.iou_loss == "giou" else iou
    overlap = measure(pick(boxes, assigned.position), assigned.truth)
    iou_error = torch.where(assigned.valid, 1 - overlap, 0)
    sums = box.square().sum(), rest.square().sum(), iou_error.sum(), assigned.valid.float().sum()
    return grid.from_positions(torch.cat([box, rest], -1)), torch.stack(sums)


def compute_deltas(
    outputs: Tensor,
    boxes: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    box_delta: Callable[[Assignments], Tensor],
) -> tuple[Tensor, Tensor, Assignments]:
    """Return (box deltas, objectness and class deltas, assignments made by anchor shape)."""
    valid = assign.mask_truths(truth, len(class_weights))
    best_iou, best_truth = assign.find_best_truths(boxes, truth, valid)

    # Each truth is assigned to the anchors of its own cell that match its shape.
    assigned = by_shape = Assignments(
        position=assign.assign_cells(truth, grid).flatten(1),
        truth=truth[:, :, None].expand(*matches.shape, 5).flatten(1, 2),
        valid=(matches & valid[..., None]).flatten(1),
        positions=grid.positions,
    )
    # A truth is also assigned to any predicted box whose IoU with it exceeds `truth_thresh`.
    # These assignments are listed first, since order decides between truths that share an anchor.
    close = best_iou > rules.truth_thresh
    if rules.truth_thresh < 1:
        everywhere = torch.arange(grid.positions, device=outputs.device).expand_as(close)
        assigned = Assignments(everywhere, best_truth, close, grid.positions).concat(by_shape)

    classes = _class_deltas(outputs[..., 5:], assigned, class_weights, rules)
    if rules.truth_thresh < 1 and rules.objectness_smooth:
        is_class = one_hot(best_truth[..., 4].long(), len(class_weights)) & close[..., None]
        is_class &= _mask_classes(by_shape, by_shape.valid, len(class_weights)).logical_not()
        smooth = class_weights * (best_iou.square()[..., None] - outputs[..., 5:])
        classes = torch.where(is_class, smooth, classes)
    box = box_delta(assigned)
    if rules.average_boxes:
        box /= (classes > 0).sum(-1, keepdim=True).clamp(min=1)
    objectness = _objectness_deltas(outputs, best_iou, close, by_shape, class_weights, rules)
    return box, torch.cat([objectness[..., None], classes], -1), by_shape


def focal_class_delta(scores: Tensor, is_class: Tensor) -> Tensor:
    """Return the class deltas for `focal_loss=1`, which fade as the true class's score nears 1."""
    p = (scores * is_class).sum(-1, keepdim=True) + 1e-15
    return (is_class.float() - scores) * (1 - p) * (1 - p - 2 * p * p.log()) / 2


def _box_deltas(
    outputs: Tensor,
    boxes: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    assigned: Assignments,
) -> Tensor:
    output = pick(outputs[..., :4], assigned.position)
    gain = rules.iou_normalizer * class_weights[assigned.class_id][..., None]
    if rules.iou_loss == "mse":
        error = grid.encode(assigned.truth, assigned.position, rules.new_coords) - output
        delta = gain * (2 - area(assigned.truth[..., 2:4]))[..., None] * error
    else:
        delta = iou_delta(pick(boxes, assigned.position), assigned.truth, rules.iou_loss)
        if not rules.new_coords:
            delta[..., 2:] *= output[..., 2:].exp()
        delta = (gain * delta).nan_to_num(0, 0, 0).clamp(-rules.max_delta, rules.max_delta)
    mask = assigned.valid if rules.colliding_boxes_add else assigned.last()
    return assigned.sum_by_position(delta, mask)


def _class_deltas(
    scores: Tensor, assigned: Assignments, class_weights: Tensor, rules: YoloRules
) -> Tensor:
    # The first truth assigned to an anchor position sets the deltas of all classes. A later truth
    # at the same position overwrites only the delta of its own class.
    classes, first = len(class_weights), assigned.first()
    is_class = one_hot(assigned.class_id, classes)
    no, yes = rules.label_smooth_eps / 2, 1 - rules.label_smooth_eps / 2
    picked = pick(scores, assigned.position)
    if rules.focal_loss:
        first_delta = focal_class_delta(picked, is_class)
    else:
        class_delta = (yes - picked) * class_weights * rules.cls_normalizer
        first_delta = torch.where(is_class, class_delta, no - picked)
    later = _mask_classes(assigned, assigned.valid & ~first, classes)
    delta = assigned.sum_by_position(first_delta, first)
    return torch.where(later, (yes - scores) * class_weights, delta)


def _mask_classes(assigned: Assignments, mask: Tensor, classes: int) -> Tensor:
    return assigned.sum_by_position(one_hot(assigned.class_id, classes).float(), mask) > 0


def _objectness_deltas(
    outputs: Tensor,
    best_iou: Tensor,
    close: Tensor,
    by_shape: Assignments,
    class_weights: Tensor,
    rules: YoloRules,
) -> Tensor:
    objectness = outputs[..., 4]
    ignored = best_iou > rules.ignore_thresh
    if rules.ignore_needs_class:
        ignored &= outputs[..., 5:].amax(-1) > _CONFIDENT_CLASS
    if rules.objectness_smooth:  # As in Darknet, the targets then come from IoU, not `by_shape`.
        target = torch.where(close, best_iou.square(), torch.where(ignored, best_iou, 0))
        return rules.obj_normalizer * (target - objectness)

    delta = torch.where(close, 1 - objectness, torch.where(ignored, 0, -objectness))
    weights = class_weights[by_shape.class_id][..., None]
    weight = by_shape.sum_by_position(weights, by_shape.last())[..., 0]
    return rules.obj_normalizer * torch.where(weight > 0, weight * (1 - objectness), delta)
