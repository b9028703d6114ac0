"""Darknet's IoU box deltas inside a kernel. `dusknet.ops.iou_delta` explains the arithmetic."""

from typing import TypeAlias

import triton
import triton.language as tl

Box: TypeAlias = tl.tuple  # x, y, w, h


@triton.jit
def _spans(p: tl.tensor, size: tl.tensor, t: float, t_size: float) -> tuple[tl.tensor, ...]:
    """Along one axis: the overlap, the hull, and how far each edge lies beyond the truth's."""
    low, high, t_low, t_high = p - size / 2, p + size / 2, t - t_size / 2, t + t_size / 2
    overlap = tl.minimum(high, t_high) - tl.maximum(low, t_low)
    hull = tl.maximum(high, t_high) - tl.minimum(low, t_low)
    return overlap, hull, t_low - low, high - t_high


@triton.jit
def overlap_ratio(box: Box, truth: Box, GENERALIZED: tl.constexpr) -> tl.tensor:
    across, hull_across, _, _ = _spans(box[0], box[2], truth[0], truth[2])
    down, hull_down, _, _ = _spans(box[1], box[3], truth[1], truth[3])
    shared = tl.maximum(across, 0.0) * tl.maximum(down, 0.0)
    union = box[2] * box[3] + truth[2] * truth[3] - shared
    ratio = tl.where(shared > 0, shared / union, 0.0)
    if GENERALIZED:
        ratio -= 1 - union / (hull_across * hull_down)
    return ratio


@triton.jit
def _atan(ratio: tl.tensor) -> tl.tensor:
    """For ratio >= 0, within 1e-7 (Abramowitz and Stegun 4.4.49). The interpreter has no atan."""
    small = tl.minimum(ratio, 1 / ratio)
    s = small * small
    high = 0.1065626393 + s * (
        -0.07528964 + s * (0.0429096138 + s * (-0.0161657367 + s * 0.0028662257))
    )
    angle = small * (1 + s * (-0.3333314528 + s * (0.1999355085 + s * (-0.1420889944 + s * high))))
    return tl.where(ratio > 1, 1.5707963268 - angle, angle)


@triton.jit
def _along_axis(
    box: Box, truth: Box, AXIS: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The deltas of the centre and of the size."""
    size, other_size = box[2 + AXIS], box[3 - AXIS]
    t_size, t_other_size = truth[2 + AXIS], truth[3 - AXIS]
    to_truth, other_to_truth = truth[AXIS] - box[AXIS], truth[1 - AXIS] - box[1 - AXIS]
    overlap, hull, low, high = _spans(box[AXIS], size, truth[AXIS], t_size)
    other_overlap, other_hull, _, _ = _spans(
        box[1 - AXIS], other_size, truth[1 - AXIS], t_other_size
    )
    low_in, high_in = (low < 0).to(tl.float32), (high < 0).to(tl.float32)
    low_out, high_out = (low > 0).to(tl.float32), (high > 0).to(tl.float32)

    shared = overlap * other_overlap
    union = size * other_size + t_size * t_other_size - shared
    move_shared, grow_shared = (
        (high_in - low_in) * other_overlap,
        (high_in + low_in) * other_overlap,
    )
    move_union, grow_union = -move_shared, 2 * other_size - grow_shared
    counts = union > 0
    if KIND != "iou":
        counts &= (overlap > 0) & (other_overlap > 0)
    move = tl.where(counts, (union * move_shared - shared * move_union) / (union * union), 0.0)
    grow = tl.where(counts, (union * grow_shared - shared * grow_union) / (union * union), 0.0)

    if KIND == "giou":
        area = hull * other_hull
        move += (area * move_union - union * (high_out - low_out) * other_hull) / (area * area)
        grow += (area * grow_union - union * (high_out + low_out) * other_hull) / (area * area)
    if KIND == "diou" or KIND == "ciou":
        diagonal = hull * hull + other_hull * other_hull
        stretch = hull * (to_truth * to_truth + other_to_truth * other_to_truth) / diagonal
        move += 2 * (to_truth - stretch * (high_out - low_out)) / diagonal
        grow += stretch * (high_out + low_out) / diagonal
    if KIND == "ciou":
        angle = _atan(t_size / t_other_size) - _atan(size / other_size)
        aspect = 0.4052847346 * angle * angle  # 4 / pi^2
        grow += aspect / (1 - shared / union + aspect + 1e-6) * 0.8105694691 * angle * other_size
    return move, grow


@triton.jit
def iou_delta(box: Box, truth: Box, KIND: tl.constexpr) -> Box:
    x, w = _along_axis(box, truth, 0, KIND)
    y, h = _along_axis(box, truth, 1, KIND)
    return x, y, w, h
