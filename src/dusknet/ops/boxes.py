"""How much boxes overlap. A box is the last axis: centre x, centre y, width, height."""

import math

import torch
from torch import Tensor


def edges(box: Tensor) -> tuple[Tensor, Tensor]:
    """The top left and bottom right corners."""
    centre, half = box[..., :2], box[..., 2:4] / 2
    return centre - half, centre + half


def area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared, union = _shared_and_union(a, b)
    return torch.where(shared > 0, shared / union, 0)


def giou(a: Tensor, b: Tensor) -> Tensor:
    _, union = _shared_and_union(a, b)
    return iou(a, b) - 1 + union / area(torch.stack(_hull(a, b), -1))


def distance_penalty(a: Tensor, b: Tensor) -> Tensor:
    """The squared distance between the centres, over that of the enclosing box's diagonal."""
    across, down = _hull(a, b)
    distance = (a[..., 0] - b[..., 0]).square() + (a[..., 1] - b[..., 1]).square()
    return distance / (across.square() + down.square()).clamp(min=1e-30)


def aspect_penalty(a_size: Tensor, b_size: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor]:
    """Complete IoU's weight, and the angle by which `b` is wider than `a`."""
    angle = (b_size[..., 0] / b_size[..., 1]).atan() - (a_size[..., 0] / a_size[..., 1]).atan()
    aspect = 4 / math.pi**2 * angle.square()
    return aspect / (1 - overlap + aspect + 1e-6), angle


def shape_similarity(a_size: Tensor, b_size: Tensor, kind: str = "iou") -> Tensor:
    """The IoU, of any kind, of boxes that share their centre."""
    shared = area(torch.minimum(a_size, b_size))
    union = area(a_size) + area(b_size) - shared
    overlap = shared / union
    if kind == "giou":
        return overlap - 1 + union / area(torch.maximum(a_size, b_size))
    if kind == "ciou":
        weight, angle = aspect_penalty(a_size, b_size, overlap)
        return overlap - weight * 4 / math.pi**2 * angle.square()
    return overlap


# These two take one axis at a time: between all pairs, that keeps the long axis innermost.


def _shared_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (a_low, a_high), (b_low, b_high) = edges(a), edges(b)
    across, down = (
        a_high[..., i].minimum(b_high[..., i]) - a_low[..., i].maximum(b_low[..., i])
        for i in (0, 1)
    )
    shared = across.clamp(min=0) * down.clamp(min=0)
    return shared, area(a[..., 2:4]) + area(b[..., 2:4]) - shared


def _hull(a: Tensor, b: Tensor) -> list[Tensor]:
    (a_low, a_high), (b_low, b_high) = edges(a), edges(b)
    return [
        a_high[..., i].maximum(b_high[..., i]) - a_low[..., i].minimum(b_low[..., i])
        for i in (0, 1)
    ]
