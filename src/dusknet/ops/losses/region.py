"""The loss of a [region] layer, YOLOv2's head. `region_delta` assigns each truth to an anchor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.ops.boxes import iou, shape_similarity
from dusknet.ops.grid import Grid
from dusknet.ops.losses import assign
from dusknet.ops.losses.assign import Assignments, one_hot, pick
from dusknet.ops.losses.yolo import focal_class_delta

# For the first `_PRIOR_IMAGES` images, each box with no truth is pulled gently toward its anchor.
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
    """Return the delta. For x, y and objectness, it includes the derivative of the sigmoid."""
    classes = outputs.shape[2] - 5
    boxes = grid.decode(outputs)
    valid = assign.mask_truths(truth, classes)

    # Each truth is assigned to the anchor in its cell with the most similar shape. Without
    # `bias_match`, the truth is compared with each anchor's predicted box, not the anchor itself.
    candidates = assign.assign_cells(truth, grid)
    shapes = grid.anchors
    if not rules.bias_match:
        shapes = pick(boxes[..., 2:], candidates.flatten(1)).view(*candidates.shape, 2)
    choice = shape_similarity(shapes, truth[:, :, None, 2:4]).argmax(-1, keepdim=True)
    assigned = Assignments(candidates.gather(2, choice)[..., 0], truth, valid, grid.positions)

    output = pick(outputs, assigned.position)
    target = iou(pick(boxes, assigned.position), truth)[..., None] if rules.rescore else 1.0
    is_class, scores = one_hot(assigned.class_id, classes), output[..., 5:]
    class_error = is_class.float() - scores
    if rules.focal_loss:
        class_error = focal_class_delta(scores, is_class)
    positive = [
        rules.coord_scale * (grid.encode(truth, assigned.position) - output[..., :4]),
        rules.object_scale * (target - output[..., 4:5]),
        rules.class_scale * class_error,
    ]

    prior = _PRIOR_WEIGHT * (seen < _PRIOR_IMAGES)
    best_iou, _ = assign.find_best_truths(boxes, truth, valid)
    negative = [
        prior * (0.5 - outputs[..., :2]),
        prior * -outputs[..., 2:4],
        -rules.noobject_scale * outputs[..., 4:5] * (best_iou <= rules.thresh)[..., None],
        torch.zeros_like(outputs[..., 5:]),
    ]

    delta = torch.where(
        assigned.any_by_position(valid)[..., None],
        assigned.sum_by_position(torch.cat(positive, -1), assigned.last()),
        torch.cat(negative, -1),
    )
    for entries in (slice(0, 2), slice(4, 5)):
        delta[..., entries] *= outputs[..., entries] * (1 - outputs[..., entries])
    return delta
