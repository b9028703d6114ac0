"""IoU and its variants. The last axis of a box tensor is centre x, centre y, width and height."""

import math

import torch
from torch import Tensor


def edges(box: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top left and bottom right corners."""
    centre, half = box[..., :2], box[..., 2:4] / 2
    return centre - half, centre + half


def area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def iou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = _intersection_and_union(a, b)
    return torch.where(intersection > 0, intersection / union, 0)


def giou(a: Tensor, b: Tensor) -> Tensor:
    _, union = _intersection_and_union(a, b)
    return iou(a, b) - 1 + union / area(torch.stack(_hull(a, b), -1))


def distance_penalty(a: Tensor, b: Tensor) -> Tensor:
    """Return DIoU's penalty: (distance between centres / enclosing box's diagonal) squared."""
    across, down = _hull(a, b)
    distance = (a[..., 0] - b[..., 0]).square() + (a[..., 1] - b[..., 1]).square()
    return distance / (across.square() + down.square()).clamp(min=1e-30)


def aspect_penalty(a_size: Tensor, b_size: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor]:
    """Return CIoU's weight alpha, and the angle atan(w / h) of `b` minus that of `a`."""
    angle = (b_size[..., 0] / b_size[..., 1]).atan() - (a_size[..., 0] / a_size[..., 1]).atan()
    aspect = 4 / math.pi**2 * angle.square()
    return aspect / (1 - overlap + aspect + 1e-6), angle


def shape_similarity(a_size: Tensor, b_size: Tensor, kind: str = "iou") -> Tensor:
    """Return the IoU, GIoU, DIoU or CIoU of two boxes of these sizes that share a centre."""
    intersection = area(torch.minimum(a_size, b_size))
    union = area(a_size) + area(b_size) - intersection
    overlap = intersection / union
    if kind == "giou":
        return overlap - 1 + union / area(torch.maximum(a_size, b_size))
    if kind == "ciou":
        weight, angle = aspect_penalty(a_size, b_size, overlap)
        return overlap - weight * 4 / math.pi**2 * angle.square()
    return overlap


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # x and y are computed separately: an all-pairs IoU is slow if its innermost axis has length 2.
    (a_low, a_high), (b_low, b_high) = edges(a), edges(b)
    across, down = (
        a_high[..., i].minimum(b_high[..., i]) - a_low[..., i].maximum(b_low[..., i])
        for i in (0, 1)
    )
    intersection = across.clamp(min=0) * down.clamp(min=0)
    return intersection, area(a[..., 2:4]) + area(b[..., 2:4]) - intersection


def _hull(a: Tensor, b: Tensor) -> list[Tensor]:
    (a_low, a_high), (b_low, b_high) = edges(a), edges(b)
    return [
        a_high[..., i].maximum(b_high[..., i]) - a_low[..., i].minimum(b_low[..., i])
        for i in (0, 1)
    ]
