"""The whole [yolo] loss in one launch. `dusknet.ops.yolo_delta` is the reference.

A program holds a block of one image's predictions in registers and walks that image's truths, so
no predictions-by-truths matrix exists, and truths that collide meet in their listed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.iou_delta import Box, iou_delta, overlap_ratio
from dusknet.kernels.triton.rows import channels_last

_TILE_ELEMENTS = 4096
_MOST_SLOTS = 128


@triton.jit
def _squash(logit: tl.tensor, NEW_COORDS: tl.constexpr) -> tl.tensor:
    value = logit.to(tl.float32)
    if not NEW_COORDS:
        value = tl.sigmoid(value)
    return value


@triton.jit
def _tamed(delta: tl.tensor, limit: float) -> tl.tensor:
    finite = tl.where(tl.abs(delta) < float("inf"), delta, 0.0)
    return tl.minimum(tl.maximum(finite, -limit), limit)


@triton.jit
def _load_truth(row: tl.tensor, exists: tl.tensor) -> tuple[Box, tl.tensor]:
    x = tl.load(row, exists, other=0.0)
    y, w = tl.load(row + 1, exists, other=0.0), tl.load(row + 2, exists, other=0.0)
    h, kind = tl.load(row + 3, exists, other=0.0), tl.load(row + 4, exists, other=0.0)
    return (x, y, w, h), kind.to(tl.int32)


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
    SLOTS: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    real = slot < rows * columns * ANCHORS
    anchor, cell = slot % ANCHORS, slot // ANCHORS
    at = (image.to(tl.int64) * rows * columns * ANCHORS + slot) * (5 + CLASSES)
    kinds = tl.arange(0, PADDED_CLASSES)[None, :]
    class_at, class_real = at[:, None] + 5 + kinds, real[:, None] & (kinds < CLASSES)

    out_x = (_squash(tl.load(logits + at, real), new_coords) - 0.5) * scale_x_y + 0.5
    out_y = (_squash(tl.load(logits + at + 1, real), new_coords) - 0.5) * scale_x_y + 0.5
    out_w = tl.load(logits + at + 2, real).to(tl.float32)
    out_h = tl.load(logits + at + 3, real).to(tl.float32)
    objectness = tl.where(real, _squash(tl.load(logits + at + 4, real), new_coords), 0.0)
    scores = tl.where(class_real, _squash(tl.load(logits + class_at, class_real), new_coords), 0.0)
    anchor_w, anchor_h = tl.load(anchors + 2 * anchor), tl.load(anchors + 2 * anchor + 1)
    if new_coords:
        times_w, times_h = 4 * out_w * out_w, 4 * out_h * out_h
    else:
        times_w, times_h = tl.exp(out_w), tl.exp(out_h)
    column, row = cell % columns, cell // columns
    box = ((column + out_x) / columns, (row + out_y) / rows, times_w * anchor_w, times_h * anchor_h)

    zero = tl.zeros((SLOTS,), tl.float32)
    best_iou, claims, misfit, last_weight = zero, zero, zero, zero
    delta_x, delta_y, delta_w, delta_h = zero, zero, zero, zero
    delta_classes = tl.zeros((SLOTS, PADDED_CLASSES), tl.float32)

    index, end = image * capacity, (image + 1) * capacity
    while tl.load(truths + index * 5, index < end, other=0.0) != 0:
        truth, kind = _load_truth(truths + index * 5, index < end)
        known = (kind >= 0) & (kind < CLASSES)
        best_iou = tl.maximum(best_iou, tl.where(known, overlap_ratio(box, truth, False), 0.0))
        home = tl.minimum((truth[1] * rows).to(tl.int32), rows - 1) * columns
        home += tl.minimum((truth[0] * columns).to(tl.int32), columns - 1)
        first = tl.program_id(0) * SLOTS
        if known & (home >= first // ANCHORS) & (home <= (first + SLOTS - 1) // ANCHORS):
            claimed = (cell == home) & (tl.load(matches + index * ANCHORS + anchor) != 0)
            weight = tl.load(class_weights + kind)
            gain = iou_normalizer * weight
            if iou_loss == "mse":
                gain *= 2 - truth[2] * truth[3]
                if new_coords:
                    goal_w = tl.sqrt(truth[2] / anchor_w) / 2
                    goal_h = tl.sqrt(truth[3] / anchor_h) / 2
                else:
                    goal_w, goal_h = tl.log(truth[2] / anchor_w), tl.log(truth[3] / anchor_h)
                dx = gain * (truth[0] * columns - column - out_x)
                dy = gain * (truth[1] * rows - row - out_y)
                dw, dh = gain * (goal_w - out_w), gain * (goal_h - out_h)
            else:
                dx, dy, dw, dh = iou_delta(box, truth, iou_loss)
                if not new_coords:
                    dw, dh = dw * times_w, dh * times_h
                dx, dy = _tamed(gain * dx, max_delta), _tamed(gain * dy, max_delta)
                dw, dh = _tamed(gain * dw, max_delta), _tamed(gain * dh, max_delta)
            if colliding_boxes_add:
                dx, dy, dw, dh = delta_x + dx, delta_y + dy, delta_w + dw, delta_h + dh
            delta_x, delta_y = tl.where(claimed, dx, delta_x), tl.where(claimed, dy, delta_y)
            delta_w, delta_h = tl.where(claimed, dw, delta_w), tl.where(claimed, dh, delta_h)

            own = kinds == kind
            error = tl.where(own, 1 - label_smooth_eps / 2, label_smooth_eps / 2) - scores
            if focal_loss:
                p = tl.sum(tl.where(own, scores, 0.0), 1)[:, None] + 1e-15
                opening = (own.to(tl.float32) - scores) * (1 - p) * (1 - p - 2 * p * tl.log(p)) / 2
            else:
                opening = tl.where(own, error * weight * cls_normalizer, error)
            joining = tl.where(own, error * weight, delta_classes)
            updated = tl.where((claims == 0)[:, None], opening, joining)
            delta_classes = tl.where(claimed[:, None] & class_real, updated, delta_classes)

            fit = overlap_ratio(box, truth, iou_loss == "giou")
            misfit += tl.where(claimed, 1 - fit, 0.0)
            claims += claimed.to(tl.float32)
            last_weight = tl.where(claimed, weight, last_weight)
        index += 1

    spared = real & (best_iou > ignore_thresh)
    if ignore_needs_class:
        spared &= tl.max(scores, 1) > 0.25
    if objectness_smooth:
        delta_object = tl.where(spared, best_iou, 0.0) - objectness
    else:
        delta_object = tl.where(spared, 0.0, -objectness)
        delta_object = tl.where(claims > 0, last_weight * (1 - objectness), delta_object)
    delta_object *= obj_normalizer
    if average_boxes:
        share = 1 / tl.maximum(tl.sum((delta_classes > 0).to(tl.float32), 1), 1.0)
        delta_x, delta_y = delta_x * share, delta_y * share
        delta_w, delta_h = delta_w * share, delta_h * share

    tl.store(delta + at, delta_x, real)
    tl.store(delta + at + 1, delta_y, real)
    tl.store(delta + at + 2, delta_w, real)
    tl.store(delta + at + 3, delta_h, real)
    tl.store(delta + at + 4, delta_object, real)
    tl.store(delta + class_at, delta_classes, class_real)

    sums = partials + (image * tl.num_programs(0) + tl.program_id(0)) * 4
    box_squares = delta_x * delta_x + delta_y * delta_y + delta_w * delta_w + delta_h * delta_h
    other_squares = delta_object * delta_object + tl.sum(delta_classes * delta_classes, 1)
    tl.store(sums, tl.sum(box_squares))
    tl.store(sums + 1, tl.sum(other_squares))
    tl.store(sums + 2, tl.sum(misfit))
    tl.store(sums + 3, tl.sum(claims))


def yolo_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    anchors: Tensor,
    class_weights: Tensor,
    **rules: float | bool | str,
) -> tuple[Tensor, Tensor]:
    """The delta, and the four sums that the cost is made of."""
    count, _, rows, columns = logits.shape
    logits = channels_last(logits)
    padded_classes = triton.next_power_of_2(len(class_weights))
    slots = max(1, min(_MOST_SLOTS, _TILE_ELEMENTS // padded_classes))
    grid = (triton.cdiv(rows * columns * len(anchors), slots), count)
    delta = torch.empty_like(logits, dtype=torch.float32)
    partials = delta.new_empty((grid[0] * count, 4))
    launch(
        _yolo_delta, grid,
        logits, truth.contiguous(), matches.contiguous(), anchors, class_weights, delta, partials,
        rows, columns, truth.shape[1], **rules,
        ANCHORS=len(anchors), CLASSES=len(class_weights), PADDED_CLASSES=padded_classes,
        SLOTS=slots,
    )  # fmt: skip
    return delta, partials.sum(0)
