"""Darknet's box deltas for `iou_loss=iou`, `giou`, `diou` and `ciou`.

They are not the gradients of those losses, and published models were trained on the difference:

- The size moves by twice the overlap's true derivative.
- For boxes that do not touch, plain IoU carries on with a negative overlap; the others drop it.
- The enclosing diagonal pushes the centre the wrong way.
- The aspect term is not divided by w^2 + h^2.
"""

import math

import torch
from torch import Tensor

from dusknet.ops.boxes import area, aspect_penalty, edges


def iou_delta(box: Tensor, truth: Tensor, kind: str) -> Tensor:
    """The deltas of x, y, w and h."""
    (low, high), (true_low, true_high) = edges(box), edges(truth)
    size, true_size = box[..., 2:4], truth[..., 2:4]
    overlap = high.minimum(true_high) - low.maximum(true_low)
    hull = high.maximum(true_high) - low.minimum(true_low)
    shared = area(overlap)[..., None]
    union = (area(size) + area(true_size))[..., None] - shared

    # An edge inside the truth bounds the overlap, and one outside it bounds the hull.
    d_shared = _move_and_grow(low > true_low, high < true_high) * _other_axis(overlap)
    d_hull = _move_and_grow(low < true_low, high > true_high)
    d_union = torch.cat([torch.zeros_like(size), 2 * size.flip(-1)], -1) - d_shared

    counts = union > 0
    if kind != "iou":
        counts = counts & (overlap > 0).all(-1, keepdim=True)
    delta = torch.where(counts, (union * d_shared - shared * d_union) / union.square(), 0)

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
        weight, angle = aspect_penalty(size, true_size, (shared / union)[..., 0])
        widen = 8 / math.pi**2 * weight * angle
        delta[..., 2] += widen * size[..., 1]
        delta[..., 3] -= widen * size[..., 0]
    return delta


def _move_and_grow(low_counts: Tensor, high_counts: Tensor) -> Tensor:
    """How a span changes when both edges move along, then when both move apart."""
    low, high = low_counts.float(), high_counts.float()
    return torch.cat([high - low, high + low], -1)


def _other_axis(extent: Tensor) -> Tensor:
    return extent.flip(-1).tile(2)
