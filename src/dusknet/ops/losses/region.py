"""The delta of a [region] layer, YOLOv2's head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.ops.boxes import iou, shape_similarity
from dusknet.ops.grid import Grid
from dusknet.ops.losses.assign import (
    Assignments,
    find_best_truths,
    focal_class_delta,
    mask_truths,
    one_hot,
    pick,
)

# Early in training, every box is pulled gently toward its anchor.
_PRIOR_IMAGES = 12800
_PRIOR_WEIGHT = 0.01


@dataclass(frozen=True, kw_only=True)
class RegionRules:
    thresh: float = 0.5
    bias_match: bool = False
    rescore: bool = False
    focal_loss: bool = False
    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0


def region_delta(
    outputs: Tensor, truth: Tensor, grid: Grid, seen: Tensor, rules: RegionRules
) -> Tensor:
    """The delta of activated slots, with the sigmoid's slope in it for x, y and objectness."""
    classes = outputs.shape[2] - 5
    boxes = grid.decode(outputs)
    real = mask_truths(truth, classes)

    # Each truth claims the one anchor of its cell that is most like it in shape.
    home = grid.home_slots(truth)
    shapes = grid.anchors
    if not rules.bias_match:
        shapes = pick(boxes[..., 2:], home.flatten(1)).view(*home.shape, 2)
    choice = shape_similarity(shapes, truth[:, :, None, 2:4]).argmax(-1, keepdim=True)
    claims = Assignments(home.gather(2, choice)[..., 0], truth, real, grid.slots)

    output = pick(outputs, claims.slot)
    goal = iou(pick(boxes, claims.slot), truth)[..., None] if rules.rescore else 1.0
    own, scores = one_hot(claims.kind, classes), output[..., 5:]
    class_error = focal_class_delta(scores, own) if rules.focal_loss else own.float() - scores
    claimed = [
        rules.coord_scale * (grid.encode(truth, claims.slot) - output[..., :4]),
        rules.object_scale * (goal - output[..., 4:5]),
        rules.class_scale * class_error,
    ]

    prior = _PRIOR_WEIGHT * (seen < _PRIOR_IMAGES)
    best_iou, _ = find_best_truths(boxes, truth, real)
    unclaimed = [
        prior * (0.5 - outputs[..., :2]),
        prior * -outputs[..., 2:4],
        -rules.noobject_scale * outputs[..., 4:5] * (best_iou <= rules.thresh)[..., None],
        torch.zeros_like(outputs[..., 5:]),
    ]

    delta = torch.where(
        claims.any_by_slot(real)[..., None],
        claims.sum_by_slot(torch.cat(claimed, -1), claims.last()),
        torch.cat(unclaimed, -1),
    )
    for squashed in (slice(0, 2), slice(4, 5)):
        delta[..., squashed] *= outputs[..., squashed] * (1 - outputs[..., squashed])
    return delta
