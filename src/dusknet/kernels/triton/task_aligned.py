"""The task-aligned loss and its gradient in three kernels, where PyTorch launches hundreds.

`dusknet.ops.losses.task_aligned` has the PyTorch equivalent and explains the method.

1. `_assign` runs once for each truth. It picks the truth's best candidates and marks each of them
   with an atomic maximum, so a contested position goes to the higher IoU.
2. `_scale_targets` runs once for each truth too, and sets the quality of the positions that it won.
3. `_compute_loss` runs on blocks of positions, and writes their loss and gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.yolo_delta import atan, measure_spans

_POSITIONS, _MAX_CLASSES = 128, 16  # The sides of a tile of class scores.
# The next two constants are the reference's: twice its `_MAX_RADIUS`, and its `_MAX_LOG_SIZE`.
_WINDOW = tl.constexpr(6)  # A truth's candidates in one head lie in a square of this many cells.
_MAX_LOG_SIZE = tl.constexpr(8.0)
_FIRST_CLASS = tl.constexpr(5)

Box: TypeAlias = tl.tuple  # The centre x, centre y, width and height, in pixels.


class Head(NamedTuple):
    """One head's grid. Triton would compile a kernel for each integer value, so they are floats."""

    anchors: Tensor
    """The anchors' widths and heights, as fractions of the image."""
    anchor_count: float
    rows: float
    columns: float
    scale_x_y: float
    radius: float


@triton.jit
def _decode(
    logits: tl.tensor, position: tl.tensor, wanted: tl.tensor, heads: tl.tuple, size: tl.tuple
) -> tuple[Box, Box]:
    """Return the boxes that `logits` point to, and each coordinate's derivative by its logit."""
    zero = tl.zeros(position.shape, tl.float32)
    x, y, range_x, range_y, anchor_w, anchor_h = zero, zero, zero, zero, zero + 1, zero + 1
    own = position
    for i in tl.static_range(len(heads)):
        head = heads[i]
        count, columns = tl.cast(head.anchor_count, tl.int32), tl.cast(head.columns, tl.int32)
        positions = count * columns * tl.cast(head.rows, tl.int32)
        here = wanted & (own >= 0) & (own < positions)
        cell, anchor = own // count, head.anchors + 2 * (own % count)
        stride_x, stride_y = size[0] / head.columns, size[1] / head.rows
        x = tl.where(here, (cell % columns + 0.5) * stride_x, x)
        y = tl.where(here, (cell // columns + 0.5) * stride_y, y)
        range_x = tl.where(here, head.scale_x_y * stride_x, range_x)
        range_y = tl.where(here, head.scale_x_y * stride_y, range_y)
        anchor_w = tl.where(here, tl.load(anchor, here, 0) * size[0], anchor_w)
        anchor_h = tl.where(here, tl.load(anchor + 1, here, 0) * size[1], anchor_h)
        own -= positions
    x, slope_x = _decode_centre(tl.load(logits, wanted, 0).to(tl.float32), x, range_x)
    y, slope_y = _decode_centre(tl.load(logits + 1, wanted, 0).to(tl.float32), y, range_y)
    w, slope_w = _decode_side(tl.load(logits + 2, wanted, 0).to(tl.float32), anchor_w)
    h, slope_h = _decode_side(tl.load(logits + 3, wanted, 0).to(tl.float32), anchor_h)
    return (x, y, w, h), (slope_x, slope_y, slope_w, slope_h)


@triton.jit
def _decode_centre(logit: tl.tensor, cell: tl.tensor, extent: tl.tensor) -> tuple[tl.tensor, ...]:
    offset = tl.sigmoid(logit)
    return cell + (offset - 0.5) * extent, offset * (1 - offset) * extent


@triton.jit
def _decode_side(logit: tl.tensor, anchor: tl.tensor) -> tuple[tl.tensor, ...]:
    side = anchor * tl.exp(tl.minimum(tl.maximum(logit, -_MAX_LOG_SIZE), _MAX_LOG_SIZE))
    return side, tl.where(tl.abs(logit) <= _MAX_LOG_SIZE, side, 0)


@triton.jit
def _load_truth(row: tl.tensor, size: tl.tuple, classes: int) -> tuple[Box, tl.tensor]:
    x, y, w, h = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    class_id = tl.minimum(tl.maximum(tl.load(row + 4).to(tl.int32), 0), classes - 1)
    return (x * size[0], y * size[1], w * size[0], h * size[1]), class_id


@triton.jit
def _list_cells(
    step: tl.tensor, centre: float, side: float, stride: float, cells: float, radius: float
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, return the window's cell number `step`, and whether it is in the box."""
    centre = centre / stride - 0.5  # Cell i now has its centre at i.
    cell = tl.ceil(centre - radius) + step
    is_near = tl.abs(cell - centre) <= tl.minimum(side / 2 / stride, radius)
    return cell.to(tl.int32), is_near & (step < 2 * radius) & (cell >= 0) & (cell < cells)


@triton.jit
def _list_candidates(
    truth: Box, least_side: float, heads: tl.tuple, size: tl.tuple, SLOTS: tl.constexpr
) -> tl.tensor:
    """Return the positions in each head's window around the truth, or -1 where one is outside."""
    slot, position, first = tl.arange(0, SLOTS), tl.full((SLOTS,), -1, tl.int32), 0
    w, h = tl.maximum(truth[2], least_side), tl.maximum(truth[3], least_side)
    for i in tl.static_range(len(heads)):
        head = heads[i]
        count, columns = tl.cast(head.anchor_count, tl.int32), tl.cast(head.columns, tl.int32)
        across, down = slot // count % _WINDOW, slot // count // _WINDOW
        stride_x, stride_y = size[0] / head.columns, size[1] / head.rows
        column, in_x = _list_cells(across, truth[0], w, stride_x, head.columns, head.radius)
        row, in_y = _list_cells(down, truth[1], h, stride_y, head.rows, head.radius)
        found = first + (row * columns + column) * count + slot % count
        position = tl.where((slot >= 0) & in_x & in_y, found, position)
        slot -= count * _WINDOW * _WINDOW
        first += count * columns * tl.cast(head.rows, tl.int32)
    return position


@triton.jit
def _measure_iou(box: Box, truth: Box) -> tuple[tl.tensor, ...]:
    """Return the IoU, the intersection's width and height, and the union."""
    across = tl.maximum(measure_spans(box[0], box[2], truth[0], truth[2])[0], 0)
    down = tl.maximum(measure_spans(box[1], box[3], truth[1], truth[3])[0], 0)
    union = box[2] * box[3] + truth[2] * truth[3] - across * down
    return across * down / union, across, down, union


@triton.jit(do_not_specialize=["positions"])
def _assign(
    logits: tl.tensor,
    truths: tl.tensor,
    is_listed: tl.tensor,
    keys: tl.tensor,
    picks: tl.tensor,
    alignments: tl.tensor,
    heads: tl.tuple,
    size: tl.tuple,
    least_side: float,
    positions: int,
    classes: int,
    top_k: int,
    SLOTS: tl.constexpr,
) -> None:
    """Pick one truth's `top_k` candidates, and write its key to those that have no larger one.

    A key has the IoU in its high 32 bits and the truth's number, from 1, in its low bits. So the
    largest key is that of the highest IoU, a tie goes to the later truth, and 0 means no truth.
    """
    number, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, slot = image * tl.num_programs(0) + number, tl.arange(0, SLOTS)
    truth, class_id = _load_truth(truths + 5 * row, size, classes)
    position = _list_candidates(truth, least_side, heads, size, SLOTS)
    allowed = tl.where(tl.load(is_listed + row), position, -1) >= 0

    own = logits + (image * positions + position) * (_FIRST_CLASS + classes)
    overlap = _measure_iou(_decode(own, position, allowed, heads, size)[0], truth)[0]
    score = tl.sigmoid(tl.load(own + _FIRST_CLASS + class_id, allowed, 0).to(tl.float32))
    cube = overlap * overlap * overlap
    alignment = tl.sqrt(score) * cube * cube  # This is score ** 0.5 * IoU ** 6.

    remaining = tl.where(allowed, alignment, -1)
    for _ in range(top_k):
        remaining = tl.where(slot == tl.argmax(remaining, 0), -1, remaining)
    is_picked = allowed & (remaining < 0)
    key = (overlap.to(tl.int32, bitcast=True).to(tl.int64) << 32) + number + 1
    tl.atomic_max(keys + image * positions + position, key, is_picked, sem="relaxed")
    tl.store(picks + row * SLOTS + slot, tl.where(is_picked, position, -1))
    tl.store(alignments + row * SLOTS + slot, alignment)


@triton.jit(do_not_specialize=["positions"])
def _scale_targets(
    keys: tl.tensor,
    picks: tl.tensor,
    alignments: tl.tensor,
    qualities: tl.tensor,
    totals: tl.tensor,
    positions: int,
    SLOTS: tl.constexpr,
) -> None:
    number, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, slot = image * tl.num_programs(0) + number, tl.arange(0, SLOTS)
    position = tl.load(picks + row * SLOTS + slot)
    key = tl.load(keys + image * positions + position, position >= 0, 0)
    won = key.to(tl.int32) == number + 1
    overlap = tl.where(won, (key >> 32).to(tl.int32).to(tl.float32, bitcast=True), 0)
    alignment = tl.load(alignments + row * SLOTS + slot, won, 0)
    quality = alignment * (tl.max(overlap, 0) / tl.maximum(tl.max(alignment, 0), 1e-30))
    tl.store(qualities + image * positions + position, quality, won)
    tl.store(totals + row, tl.sum(quality, 0))


@triton.jit
def _measure_overlap(box: Box, truth: Box, KIND: tl.constexpr) -> tuple[tl.tensor, Box]:
    """Return the IoU, GIoU, DIoU or CIoU, and its derivatives by the box's coordinates."""
    iou, across, down, union = _measure_iou(box, truth)
    _, hull_w, before_x, after_x = measure_spans(box[0], box[2], truth[0], truth[2])
    _, hull_h, before_y, after_y = measure_spans(box[1], box[3], truth[1], truth[3])
    # Each `by_` variable is the partial derivative of `value` by the quantity that it names.
    value, by_union, zero = iou, -iou / union, tl.zeros_like(iou)
    by_x, by_y, by_w, by_h, by_hull_w, by_hull_h = zero, zero, zero, zero, zero, zero
    if KIND == "giou":
        filled = union / (hull_w * hull_h)
        value += filled - 1
        by_union += filled / union
        by_hull_w, by_hull_h = -filled / hull_w, -filled / hull_h
    if KIND == "diou" or KIND == "ciou":
        dx, dy, diagonal = box[0] - truth[0], box[1] - truth[1], hull_w * hull_w + hull_h * hull_h
        penalty = (dx * dx + dy * dy) / diagonal
        value -= penalty
        by_x, by_y = -2 * dx / diagonal, -2 * dy / diagonal
        by_hull_w, by_hull_h = 2 * penalty * hull_w / diagonal, 2 * penalty * hull_h / diagonal
    if KIND == "ciou":
        angle = atan(tl.maximum(truth[2], 1e-3) / tl.maximum(truth[3], 1e-3))
        angle -= atan(box[2] / box[3])
        aspect = 0.4052847346 * angle * angle  # The constant is 4 / pi ** 2.
        weight = aspect / (1 - iou + aspect + 1e-6)
        value -= weight * aspect
        by_ratio = 2 * 0.4052847346 * weight * angle / (box[2] * box[2] + box[3] * box[3])
        by_w, by_h = by_ratio * box[3], -by_ratio * box[2]
    by_intersection = tl.where(across * down > 0, 1 / union - by_union, 0)
    edges_x = _differentiate_edges(before_x, after_x, by_intersection * down, by_hull_w)
    edges_y = _differentiate_edges(before_y, after_y, by_intersection * across, by_hull_h)
    by_w += edges_x[1] + by_union * box[3]
    by_h += edges_y[1] + by_union * box[2]
    return value, (by_x + edges_x[0], by_y + edges_y[0], by_w, by_h)


@triton.jit
def _differentiate_edges(
    before: tl.tensor, after: tl.tensor, by_overlap: tl.tensor, by_hull: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, return the derivatives by the centre and the side that come from the edges.

    An edge that overhangs the truth moves the enclosing box, and any other moves the intersection.
    """
    low, high = tl.where(before > 0, by_hull, by_overlap), tl.where(after > 0, by_hull, by_overlap)
    return high - low, (high + low) / 2


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0, tl.PropagateNan.ALL) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["positions", "capacity"])
def _compute_loss(
    logits: tl.tensor,
    truths: tl.tensor,
    keys: tl.tensor,
    qualities: tl.tensor,
    total_quality: tl.tensor,
    gradients: tl.tensor,
    losses: tl.tensor,
    heads: tl.tuple,
    size: tl.tuple,
    positions: int,
    classes: int,
    capacity: int,
    box_weight: float,
    class_weight: float,
    KIND: tl.constexpr,
    POSITIONS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    position = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)
    image, inside = tl.program_id(1).to(tl.int64), position < positions
    at = (image * positions + position) * (_FIRST_CLASS + classes)
    number = tl.load(keys + image * positions + position, inside, 0).to(tl.int32) - 1
    is_assigned = number >= 0
    quality = tl.load(qualities + image * positions + position, is_assigned, 0)
    row = truths + 5 * (image * capacity + tl.maximum(number, 0))
    truth, class_id = _load_truth(row, size, classes)
    normalizer = tl.num_programs(1) / tl.maximum(tl.load(total_quality), 1)

    box, slopes = _decode(logits + at, position, is_assigned, heads, size)
    overlap, derivatives = _measure_overlap(box, truth, KIND)
    weight = normalizer * box_weight * quality
    loss = tl.where(is_assigned, weight * (1 - overlap), 0)
    for i in tl.static_range(4):
        gradient = tl.where(is_assigned, -weight * derivatives[i] * slopes[i], 0)
        tl.store(gradients + at + i, gradient, inside)

    objectness = tl.load(logits + at + 4, inside, 0).to(tl.float32)
    loss += _softplus(-objectness) / positions
    tl.store(gradients + at + 4, -tl.sigmoid(-objectness) / positions, inside)

    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)[None, :]
        tile, in_tile = at[:, None] + _FIRST_CLASS + column, inside[:, None] & (column < classes)
        logit = tl.load(logits + tile, in_tile, 0).to(tl.float32)
        target = tl.where(column == class_id[:, None], quality[:, None], 0)
        entropy = tl.where(in_tile, _softplus(logit) - target * logit, 0)
        loss += normalizer * class_weight * tl.sum(entropy, 1)
        error = tl.sigmoid(logit) - target
        tl.store(gradients + tile, normalizer * class_weight * error, in_tile)
    part = image * tl.num_programs(0) + tl.program_id(0)
    tl.store(losses + part, tl.sum(tl.where(inside, loss, 0), 0))


def compute_loss_and_gradient(
    logits: Tensor,
    truth: Tensor,
    is_listed: Tensor,
    heads: Sequence[Head],
    size: tuple[float, float],
    least_side: float,
    *,
    iou_loss: str,
    iou_normalizer: float,
    cls_normalizer: float,
    top_k: int,
) -> tuple[Tensor, Tensor]:
    """`logits` is contiguous (N, positions, entries), and `size` is the input's (width, height)."""
    (images, positions, entries), capacity = logits.shape, truth.shape[1]
    classes, truth, heads = entries - _FIRST_CLASS.value, truth.contiguous(), tuple(heads)
    slots = triton.next_power_of_2(_WINDOW.value**2 * sum(len(head.anchors) for head in heads))
    keys = truth.new_zeros(images, positions, dtype=torch.int64)
    picks = truth.new_empty(images, capacity, slots, dtype=torch.int32)
    alignments, totals = truth.new_empty(picks.shape), truth.new_empty(images, capacity)
    qualities, gradients = truth.new_empty(keys.shape), truth.new_empty(logits.shape)
    losses = truth.new_empty(images, blocks := triton.cdiv(positions, _POSITIONS))
    launch(
        _assign, (capacity, images),
        logits, truth, is_listed, keys, picks, alignments, heads, size, least_side, positions,
        classes, top_k, slots,
    )  # fmt: skip
    launch(
        _scale_targets, (capacity, images),
        keys, picks, alignments, qualities, totals, positions, slots,
    )  # fmt: skip
    launch(
        _compute_loss, (blocks, images),
        logits, truth, keys, qualities, totals.sum(), gradients, losses, heads, size, positions,
        classes, capacity, float(iou_normalizer), float(cls_normalizer), iou_loss, _POSITIONS,
        min(triton.next_power_of_2(classes), _MAX_CLASSES),
    )  # fmt: skip
    return losses.sum(), gradients
