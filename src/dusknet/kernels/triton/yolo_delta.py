"""The whole [yolo] loss in one kernel. `dusknet.ops.losses.yolo` has the PyTorch equivalent.

Each program holds a block of one image's predictions in registers and loops over that image's
truths, so no predictions-by-truths matrix is needed. Truths that are assigned to the same
prediction are applied in their listed order.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch

_TILE_ELEMENTS = 4096
_MAX_POSITIONS = 128

Box: TypeAlias = tl.tuple  # The centre x, centre y, width and height.


@triton.jit
def measure_spans(p: tl.tensor, size: tl.tensor, t: float, t_size: float) -> tuple[tl.tensor, ...]:
    """Return the 1-D overlap, the enclosing length, and how far `p` overhangs each end of `t`."""
    low, high, t_low, t_high = p - size / 2, p + size / 2, t - t_size / 2, t + t_size / 2
    overlap = tl.minimum(high, t_high) - tl.maximum(low, t_low)
    hull = tl.maximum(high, t_high) - tl.minimum(low, t_low)
    return overlap, hull, t_low - low, high - t_high


@triton.jit
def _iou(box: Box, truth: Box, GENERALIZED: tl.constexpr) -> tl.tensor:
    across, hull_across, _, _ = measure_spans(box[0], box[2], truth[0], truth[2])
    down, hull_down, _, _ = measure_spans(box[1], box[3], truth[1], truth[3])
    inter = tl.maximum(across, 0.0) * tl.maximum(down, 0.0)
    union = box[2] * box[3] + truth[2] * truth[3] - inter
    ratio = tl.where(inter > 0, inter / union, 0.0)
    if GENERALIZED:
        ratio -= 1 - union / (hull_across * hull_down)
    return ratio


@triton.jit
def atan(ratio: tl.tensor) -> tl.tensor:
    """Return atan(ratio) to within 1e-7, for ratio >= 0 (Abramowitz and Stegun 4.4.49)."""
    # Triton's own atan does not run in its interpreter.
    small = tl.minimum(ratio, 1 / ratio)
    s = small * small
    high = 0.1065626393 + s * (
        -0.07528964 + s * (0.0429096138 + s * (-0.0161657367 + s * 0.0028662257))
    )
    angle = small * (1 + s * (-0.3333314528 + s * (0.1999355085 + s * (-0.1420889944 + s * high))))
    return tl.where(ratio > 1, 1.5707963268 - angle, angle)


@triton.jit
def _axis_delta(
    box: Box, truth: Box, AXIS: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the IoU loss's deltas (negative gradients) for the centre and size on one axis."""
    size, other_size = box[2 + AXIS], box[3 - AXIS]
    t_size, t_other_size = truth[2 + AXIS], truth[3 - AXIS]
    to_truth, other_to_truth = truth[AXIS] - box[AXIS], truth[1 - AXIS] - box[1 - AXIS]
    overlap, hull, low, high = measure_spans(box[AXIS], size, truth[AXIS], t_size)
    other_overlap, other_hull, _, _ = measure_spans(
        box[1 - AXIS], other_size, truth[1 - AXIS], t_other_size
    )
    low_in, high_in = (low < 0).to(tl.float32), (high < 0).to(tl.float32)
    low_out, high_out = (low > 0).to(tl.float32), (high > 0).to(tl.float32)

    inter = overlap * other_overlap
    union = size * other_size + t_size * t_other_size - inter
    move_inter = (high_in - low_in) * other_overlap
    grow_inter = (high_in + low_in) * other_overlap
    move_union, grow_union = -move_inter, 2 * other_size - grow_inter
    counts = union > 0
    if KIND != "iou":
        counts &= (overlap > 0) & (other_overlap > 0)
    move = tl.where(counts, (union * move_inter - inter * move_union) / (union * union), 0.0)
    grow = tl.where(counts, (union * grow_inter - inter * grow_union) / (union * union), 0.0)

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
        angle = atan(t_size / t_other_size) - atan(size / other_size)
        aspect = 0.4052847346 * angle * angle  # 4 / pi^2
        grow += aspect / (1 - inter / union + aspect + 1e-6) * 0.8105694691 * angle * other_size
    return move, grow


@triton.jit
def _iou_delta(box: Box, truth: Box, KIND: tl.constexpr) -> Box:
    """Return Darknet's IoU loss deltas for (x, y, w, h). See `dusknet.ops.losses.iou`."""
    x, w = _axis_delta(box, truth, 0, KIND)
    y, h = _axis_delta(box, truth, 1, KIND)
    return x, y, w, h


@triton.jit
def _activate(logit: tl.tensor, NEW_COORDS: tl.constexpr) -> tl.tensor:
    value = logit.to(tl.float32)
    if not NEW_COORDS:
        value = tl.sigmoid(value)
    return value


@triton.jit
def _clip(delta: tl.tensor, limit: float) -> tl.tensor:
    finite = tl.where(tl.abs(delta) < float("inf"), delta, 0.0)
    return tl.minimum(tl.maximum(finite, -limit), limit)


@triton.jit
def _load_truth(row: tl.tensor, exists: tl.tensor) -> tuple[Box, tl.tensor]:
    x = tl.load(row, exists, other=0.0)
    y, w = tl.load(row + 1, exists, other=0.0), tl.load(row + 2, exists, other=0.0)
    h, class_id = tl.load(row + 3, exists, other=0.0), tl.load(row + 4, exists, other=0.0)
    return (x, y, w, h), class_id.to(tl.int32)


@triton.jit(do_not_specialize=["rows", "columns", "capacity"])
def _yolo_delta(
    logits: tl.tensor,
    truths: tl.tensor,
    matches: tl.tensor,
    anchors: tl.tensor,
    class_weights: tl.tensor,
    delta: tl.tensor,
    partials: tl.tensor,
    rows: int,
    columns: int,
    capacity: int,
    scale_x_y: float,
    ignore_thresh: float,
    iou_normalizer: float,
    obj_normalizer: float,
    cls_normalizer: float,
    label_smooth_eps: float,
    max_delta: float,
    new_coords: tl.constexpr,
    iou_loss: tl.constexpr,
    objectness_smooth: tl.constexpr,
    focal_loss: tl.constexpr,
    ignore_needs_class: tl.constexpr,
    colliding_boxes_add: tl.constexpr,
    average_boxes: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
    PADDED_CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = position < rows * columns * ANCHORS
    anchor, cell = position % ANCHORS, position // ANCHORS
    at = (image.to(tl.int64) * rows * columns * ANCHORS + position) * (5 + CLASSES)
    class_ids = tl.arange(0, PADDED_CLASSES)[None, :]
    class_at, in_range = at[:, None] + 5 + class_ids, valid[:, None] & (class_ids < CLASSES)

    out_x = (_activate(tl.load(logits + at, valid), new_coords) - 0.5) * scale_x_y + 0.5
    out_y = (_activate(tl.load(logits + at + 1, valid), new_coords) - 0.5) * scale_x_y + 0.5
    out_w = tl.load(logits + at + 2, valid).to(tl.float32)
    out_h = tl.load(logits + at + 3, valid).to(tl.float32)
    objectness = tl.where(valid, _activate(tl.load(logits + at + 4, valid), new_coords), 0.0)
    scores = tl.where(in_range, _activate(tl.load(logits + class_at, in_range), new_coords), 0.0)
    anchor_w, anchor_h = tl.load(anchors + 2 * anchor), tl.load(anchors + 2 * anchor + 1)
    if new_coords:
        times_w, times_h = 4 * out_w * out_w, 4 * out_h * out_h
    else:
        times_w, times_h = tl.exp(out_w), tl.exp(out_h)
    column, row = cell % columns, cell // columns
    box = ((column + out_x) / columns, (row + out_y) / rows, times_w * anchor_w, times_h * anchor_h)

    zero = tl.zeros((BLOCK,), tl.float32)
    best_iou, assignments, iou_error, last_weight = zero, zero, zero, zero
    delta_x, delta_y, delta_w, delta_h = zero, zero, zero, zero
    delta_classes = tl.zeros((BLOCK, PADDED_CLASSES), tl.float32)

    index, end = image * capacity, (image + 1) * capacity
    while tl.load(truths + index * 5, index < end, other=0.0) != 0:
        truth, class_id = _load_truth(truths + index * 5, index < end)
        known = (class_id >= 0) & (class_id < CLASSES)
        best_iou = tl.maximum(best_iou, tl.where(known, _iou(box, truth, False), 0.0))
        true_cell = tl.minimum((truth[1] * rows).to(tl.int32), rows - 1) * columns
        true_cell += tl.minimum((truth[0] * columns).to(tl.int32), columns - 1)
        first = tl.program_id(0) * BLOCK
        if known & (true_cell >= first // ANCHORS) & (true_cell <= (first + BLOCK - 1) // ANCHORS):
            assigned = (cell == true_cell) & (tl.load(matches + index * ANCHORS + anchor) != 0)
            weight = tl.load(class_weights + class_id)
            gain = iou_normalizer * weight
            if iou_loss == "mse":
                gain *= 2 - truth[2] * truth[3]
                if new_coords:
                    target_w = tl.sqrt(truth[2] / anchor_w) / 2
                    target_h = tl.sqrt(truth[3] / anchor_h) / 2
                else:
                    target_w, target_h = tl.log(truth[2] / anchor_w), tl.log(truth[3] / anchor_h)
                dx = gain * (truth[0] * columns - column - out_x)
                dy = gain * (truth[1] * rows - row - out_y)
                dw, dh = gain * (target_w - out_w), gain * (target_h - out_h)
            else:
                dx, dy, dw, dh = _iou_delta(box, truth, iou_loss)
                if not new_coords:
                    dw, dh = dw * times_w, dh * times_h
                dx, dy = _clip(gain * dx, max_delta), _clip(gain * dy, max_delta)
                dw, dh = _clip(gain * dw, max_delta), _clip(gain * dh, max_delta)
            if colliding_boxes_add:
                dx, dy, dw, dh = delta_x + dx, delta_y + dy, delta_w + dw, delta_h + dh
            delta_x, delta_y = tl.where(assigned, dx, delta_x), tl.where(assigned, dy, delta_y)
            delta_w, delta_h = tl.where(assigned, dw, delta_w), tl.where(assigned, dh, delta_h)

            own = class_ids == class_id
            error = tl.where(own, 1 - label_smooth_eps / 2, label_smooth_eps / 2) - scores
            if focal_loss:
                p = tl.sum(tl.where(own, scores, 0.0), 1)[:, None] + 1e-15
                if_first = (own.to(tl.float32) - scores) * (1 - p) * (1 - p - 2 * p * tl.log(p)) / 2
            else:
                if_first = tl.where(own, error * weight * cls_normalizer, error)
            if_later = tl.where(own, error * weight, delta_classes)
            updated = tl.where((assignments == 0)[:, None], if_first, if_later)
            delta_classes = tl.where(assigned[:, None] & in_range, updated, delta_classes)

            overlap = _iou(box, truth, iou_loss == "giou")
            iou_error += tl.where(assigned, 1 - overlap, 0.0)
            assignments += assigned.to(tl.float32)
            last_weight = tl.where(assigned, weight, last_weight)
        index += 1

    ignored = valid & (best_iou > ignore_thresh)
    if ignore_needs_class:
        ignored &= tl.max(scores, 1) > 0.25
    if objectness_smooth:
        delta_object = tl.where(ignored, best_iou, 0.0) - objectness
    else:
        delta_object = tl.where(ignored, 0.0, -objectness)
        delta_object = tl.where(assignments > 0, last_weight * (1 - objectness), delta_object)
    delta_object *= obj_normalizer
    if average_boxes:
        average = 1 / tl.maximum(tl.sum((delta_classes > 0).to(tl.float32), 1), 1.0)
        delta_x, delta_y = delta_x * average, delta_y * average
        delta_w, delta_h = delta_w * average, delta_h * average

    tl.store(delta + at, delta_x, valid)
    tl.store(delta + at + 1, delta_y, valid)
    tl.store(delta + at + 2, delta_w, valid)
    tl.store(delta + at + 3, delta_h, valid)
    tl.store(delta + at + 4, delta_object, valid)
    tl.store(delta + class_at, delta_classes, in_range)

    sums = partials + (image * tl.num_programs(0) + tl.program_id(0)) * 4
    box_squares = delta_x * delta_x + delta_y * delta_y + delta_w * delta_w + delta_h * delta_h
    other_squares = delta_object * delta_object + tl.sum(delta_classes * delta_classes, 1)
    tl.store(sums, tl.sum(box_squares))
    tl.store(sums + 1, tl.sum(other_squares))
    tl.store(sums + 2, tl.sum(iou_error))
    tl.store(sums + 3, tl.sum(assignments))


def yolo_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    anchors: Tensor,
    class_weights: Tensor,
    **rules: float | bool | str,
) -> tuple[Tensor, Tensor]:
    """Return the delta and the four sums that `ops.losses.yolo.yolo_delta` describes."""
    count, _, rows, columns = logits.shape
    logits = logits.contiguous(memory_format=torch.channels_last)
    padded_classes = triton.next_power_of_2(len(class_weights))
    block = max(1, min(_MAX_POSITIONS, _TILE_ELEMENTS // padded_classes))
    grid = (triton.cdiv(rows * columns * len(anchors), block), count)
    delta = torch.empty_like(logits, dtype=torch.float32)
    partials = delta.new_empty((grid[0] * count, 4))
    launch(
        _yolo_delta, grid,
        logits, truth.contiguous(), matches.contiguous(), anchors, class_weights, delta, partials,
        rows, columns, truth.shape[1], **rules,
        ANCHORS=len(anchors), CLASSES=len(class_weights), PADDED_CLASSES=padded_classes,
        BLOCK=block,
    )  # fmt: skip
    return delta, partials.sum(0)
