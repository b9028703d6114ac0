"""Darknet's box deltas for `iou_loss=iou`, `giou`, `diou` and `ciou`.

Published models were trained with these deltas, which differ from the true gradients as follows:

- The IoU term's deltas for w and h are twice the true derivatives.
- If the boxes do not touch, `iou` treats the gap between them as a negative overlap. The other
  losses drop their IoU term.
- In DIoU and CIoU, the term for the enclosing box's diagonal moves the centre the wrong way.
- CIoU's aspect ratio term is not divided by w^2 + h^2.
"""

import math

import torch
from torch import Tensor

from dusknet.ops.boxes import area, aspect_penalty, edges


def iou_delta(box: Tensor, truth: Tensor, kind: str) -> Tensor:
    """Return the deltas of x, y, w and h."""
    (low, high), (true_low, true_high) = edges(box), edges(truth)
    size, true_size = box[..., 2:4], truth[..., 2:4]
    overlap = high.minimum(true_high) - low.maximum(true_low)
    hull = high.maximum(true_high) - low.minimum(true_low)
    inter = area(overlap)[..., None]
    union = (area(size) + area(true_size))[..., None] - inter

    # If an edge of `box` lies inside the true box, it is an edge of their intersection. If it lies
    # outside, it is an edge of their hull, which is the smallest box that encloses both.
    d_inter = _move_and_grow(low > true_low, high < true_high) * _other_axis(overlap)
    d_hull = _move_and_grow(low < true_low, high > true_high)
    d_union = torch.cat([torch.zeros_like(size), 2 * size.flip(-1)], -1) - d_inter

    valid = union > 0
    if kind != "iou":
        valid = valid & (overlap > 0).all(-1, keepdim=True)
    delta = torch.where(valid, (union * d_inter - inter * d_union) / union.square(), 0)

    if kind == "giou":
        enclosing = area(hull)[..., None]
        delta += (enclosing * d_union - union * d_hull * _other_axis(hull)) / enclosing.square()
    if kind in ("diou", "ciou"):
        to_truth = truth[..., :2] - box[..., :2]
        diagonal = hull.square().sum(-1, keepdim=True)
        stretch = hull * to_truth.square().sum(-1, keepdim=True) / diagonal
        delta[..., :2] += 2 * (to_truth - stretch * d_hull[..., :2]) / diagonal
        delta[..., 2:] += stretch * d_hull[..., 2:] / diagonal
    if kind == "ciou":
        weight, angle = aspect_penalty(size, true_size, (inter / union)[..., 0])
        widen = 8 / math.pi**2 * weight * angle
        delta[..., 2] += widen * size[..., 1]
        delta[..., 3] -= widen * size[..., 0]
    return delta


def _move_and_grow(low_mask: Tensor, high_mask: Tensor) -> Tensor:
    """Return how the side lengths of the intersection or hull change with the box's x, y, w and h.

    For each axis, the masks say whether that rectangle shares the box's low and high edges.
    """
    low, high = low_mask.float(), high_mask.float()
    return torch.cat([high - low, high + low], -1)


def _other_axis(extent: Tensor) -> Tensor:
    return extent.flip(-1).tile(2)
