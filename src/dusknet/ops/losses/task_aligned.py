"""The task-aligned loss, after TOOD (Feng et al., 2021), computed over all heads together.

Each truth is assigned to the nearby anchor positions whose predictions are already best for it, in
both class score and IoU. A position's class target grows with that quality, so that the score also
ranks boxes by how well they fit. Objectness is only pushed to 1, which leaves the score to the
classes when Darknet multiplies the two.

Boxes here are (x, y, w, h) in pixels. N counts images, P anchor positions and T truths.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegativeFloat, Positive
from dusknet.kernels.backend import use_triton
from dusknet.ops.boxes import aspect_penalty, distance_penalty, giou, iou
from dusknet.ops.grid import Grid
from dusknet.ops.straight_through import inject_delta

_SCORE_POWER, _IOU_POWER = 0.5, 6
_MAX_RADIUS = 3  # A candidate's centre is at most this many cells from the truth's centre.
_MAX_LOG_SIZE = 8  # Sizes are exponentials, so their logits are clamped to keep the IoU finite.


@dataclass(frozen=True, kw_only=True)
class TaskAlignedRules:
    iou_loss: Literal["iou", "giou", "diou", "ciou"] = "diou"
    iou_normalizer: NonNegativeFloat = 12
    """The weight of the box loss."""
    cls_normalizer: NonNegativeFloat = 0.75
    """The weight of the class loss."""
    top_k: Positive = 13
    """The number of anchor positions that each truth is assigned to, at most."""


class HeadLogits(NamedTuple):
    """The input of one [yolo] layer, with what is needed to decode it."""

    x: Tensor
    grid: Grid
    scale_x_y: float

    @property
    def radius(self) -> float:
        """The distance in cells within which the candidates lie. A cell reaches only so far."""
        return min(_MAX_RADIUS, self.scale_x_y / 2)


class Targets(NamedTuple):
    """What each anchor position should predict. Where `quality` is 0, it has no truth."""

    truth: Tensor
    """The assigned truth's box and class id, as (N, P, 5)."""
    quality: Tensor
    """The target of that class's score, as (N, P). It is also the weight of the box loss."""


def task_aligned_loss(
    heads: Sequence[HeadLogits], truth: Tensor, input_size: tuple[int, int], rules: TaskAlignedRules
) -> Tensor:
    """Return the loss, summed over the images. `input_size` is the input's (height, width)."""
    if truth.dtype == torch.float32 and truth.numel() and use_triton(truth.device):
        return _compute_in_triton(heads, truth, input_size, rules)
    boxes, scores = decode_heads(heads, truth.dtype)
    boxes, truth = _to_pixels(boxes, input_size), _to_pixels(truth, input_size)
    objectness, classes = scores[..., 0], scores[..., 1:]

    with torch.no_grad():
        candidates = list_candidates(heads, truth, input_size)
        targets = assign_truths(boxes, classes, truth, *candidates, rules.top_k)
        class_ids = targets.truth[..., 4:].long()
        wanted = torch.zeros_like(classes).scatter_(2, class_ids, targets.quality[..., None])

    overlap = _compute_overlap(boxes, targets.truth[..., :4], rules.iou_loss)
    box_loss = ((1 - overlap) * targets.quality).sum()
    class_loss = F.binary_cross_entropy_with_logits(classes, wanted, reduction="sum")
    total = rules.iou_normalizer * box_loss + rules.cls_normalizer * class_loss
    mean = total / targets.quality.sum().clamp(min=1) - F.logsigmoid(objectness).mean()
    return len(truth) * mean


def decode_heads(heads: Sequence[HeadLogits], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return all boxes as fractions of the image, and the logits of objectness and the classes."""
    logits = [head.grid.to_positions(head.x.to(dtype)) for head in heads]
    boxes = torch.cat([_decode(*each) for each in zip(heads, logits, strict=True)], 1)
    return boxes, torch.cat([each[..., 4:] for each in logits], 1)


def _compute_in_triton(
    heads: Sequence[HeadLogits], truth: Tensor, input_size: tuple[int, int], rules: TaskAlignedRules
) -> Tensor:
    from dusknet.kernels.triton.task_aligned import Head, compute_loss_and_gradient

    logits = torch.cat([head.grid.to_positions(head.x) for head in heads], 1)
    grids = []
    for head in heads:
        grid = head.grid
        numbers = len(grid.anchors), grid.rows, grid.columns, head.scale_x_y, head.radius
        grids.append(Head(grid.anchors.float().contiguous(), *map(float, numbers)))
    size = float(input_size[1]), float(input_size[0])
    least_side = _find_least_side(heads, input_size)
    loss, gradient = compute_loss_and_gradient(
        logits.detach(), truth, _mask_listed(truth), grids, size, least_side, **asdict(rules)
    )
    return inject_delta(logits, gradient.neg_(), loss)


def list_candidates(
    heads: Sequence[HeadLogits], truth: Tensor, input_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the anchor positions in a window around each truth, and which of them may take it.

    Both are (N, T, candidates). A position may take a truth if its cell's centre is inside the box.
    Listing only a window keeps the work independent of the grids' sizes.
    """
    height, width = input_size
    half_size = truth[..., 2:4].clamp(min=_find_least_side(heads, input_size)) / 2
    positions, allowed, first = [], [], 0
    for head in heads:
        grid, anchors, radius = head.grid, len(head.grid.anchors), head.radius
        column, in_x = _list_cells(truth[..., 0], half_size[..., 0], width, grid.columns, radius)
        row, in_y = _list_cells(truth[..., 1], half_size[..., 1], height, grid.rows, radius)
        cell = row[..., :, None, None] * grid.columns + column[..., None, :, None]
        position = cell * anchors + torch.arange(first, first + anchors, device=truth.device)
        inside = in_y[..., :, None, None] & in_x[..., None, :, None]
        positions.append(position.flatten(2))
        allowed.append(inside.expand_as(position).flatten(2))
        first += grid.positions
    return torch.cat(positions, 2), torch.cat(allowed, 2) & _mask_listed(truth)


def assign_truths(
    boxes: Tensor, classes: Tensor, truth: Tensor, position: Tensor, allowed: Tensor, top_k: int
) -> Targets:
    """Give each truth its `top_k` best candidates. A contested one goes to the higher IoU."""
    image = torch.arange(len(truth), device=truth.device)[:, None, None]
    class_id = truth[..., 4:].long().clamp(0, classes.shape[2] - 1)
    overlap = iou(boxes[image, position], truth[..., None, :4])
    score = classes[image, position, class_id].sigmoid()
    alignment = (score**_SCORE_POWER * overlap**_IOU_POWER).where(allowed, -1)

    alignment, best = alignment.topk(min(top_k, alignment.shape[2]))
    position, overlap = position.gather(2, best), overlap.gather(2, best)
    winner, won = _settle_contests(position, overlap.where(alignment >= 0, -1), boxes.shape[1])

    # Scale the alignments so that each truth's highest one equals its highest IoU.
    alignment, overlap = alignment.where(won, 0), overlap.where(won, 0)
    scale = overlap.amax(2, keepdim=True) / alignment.amax(2, keepdim=True).clamp(min=1e-30)
    quality = (alignment * scale).flatten(1).gather(1, winner.clamp(min=0)).where(winner >= 0, 0)
    rows = torch.cat([truth[..., :4], class_id], 2)
    return Targets(rows[image[..., 0], winner.clamp(min=0) // position.shape[2]], quality)


def _settle_contests(position: Tensor, overlap: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Choose, for each anchor position, the candidate with the highest IoU that is not negative.

    Return the winners' indices among an image's flattened candidates as (N, P), with -1 for none,
    and a mask of the candidates that won. A tie goes to the later truth.
    """
    shape, position, overlap = position.shape, position.flatten(1), overlap.flatten(1)
    highest = overlap.new_zeros(len(overlap), positions).scatter_reduce(
        1, position, overlap, "amax"
    )
    index = torch.arange(position.shape[1], device=position.device)
    tied = index.where(overlap == highest.gather(1, position), -1)
    winner = position.new_full(highest.shape, -1).scatter_reduce(1, position, tied, "amax")
    return winner, (winner.gather(1, position) == index).view(shape)


def _mask_listed(truth: Tensor) -> Tensor:
    return (truth[..., :1] == 0).cumsum(1) == 0  # A row whose x is 0 ends an image's list.


def _find_least_side(heads: Sequence[HeadLogits], input_size: tuple[int, int]) -> float:
    """A tiny box may hold no cell's centre, so each counts as at least two cells wide and high."""
    height, width = input_size
    return 2 * min(max(width / head.grid.columns, height / head.grid.rows) for head in heads)


def _list_cells(
    centre: Tensor, half_size: Tensor, pixels: int, cells: int, radius: float
) -> tuple[Tensor, Tensor]:
    """Along one axis, return the cells within `radius` of each centre, and which are in its box."""
    stride = pixels / cells
    centre = centre[..., None] / stride - 0.5  # Cell i now has its centre at i.
    cell = (centre - radius).ceil() + torch.arange(math.ceil(2 * radius), device=centre.device)
    is_near = (cell - centre).abs() <= (half_size[..., None] / stride).clamp(max=radius)
    return cell.long().clamp(0, cells - 1), is_near & (cell >= 0) & (cell < cells)


def _decode(head: HeadLogits, logits: Tensor) -> Tensor:
    offset = (logits[..., :2].sigmoid() - 0.5) * head.scale_x_y + 0.5
    log_size = logits[..., 2:4].clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE)
    return head.grid.decode(torch.cat([offset, log_size], 2))


def _to_pixels(rows: Tensor, input_size: tuple[int, int]) -> Tensor:
    """Scale the first four columns, which are fractions of the image, and keep any others."""
    scale = rows.new_ones(rows.shape[2])  # A CUDA graph cannot copy a Python list to the device.
    scale[0:4:2].fill_(input_size[1])
    scale[1:4:2].fill_(input_size[0])
    return rows * scale


def _compute_overlap(box: Tensor, truth: Tensor, kind: str) -> Tensor:
    if kind == "giou":
        return giou(box, truth)
    overlap = iou(box, truth)
    if kind == "iou":
        return overlap
    penalty = distance_penalty(box, truth)
    if kind == "ciou":  # A padding row has no size, so its aspect ratio would be NaN.
        weight, angle = aspect_penalty(box[..., 2:], truth[..., 2:].clamp(min=1e-3), overlap)
        penalty = penalty + weight.detach() * (2 / math.pi * angle).square()
    return overlap - penalty
