"""The delta of a [detection] layer."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dusknet.formats.options import Positive
from dusknet.ops.boxes import area, iou
from dusknet.ops.losses.assign import Assignments, mask_truths, one_hot

_SMALLEST_SIDE, _SMALL_AREA = 0.001, 0.1


@dataclass(frozen=True, kw_only=True)
class DetectionRules:
    side: Positive = 7
    sqrt: bool = False
    """The network predicts the roots of width and height."""
    rescore: bool = False
    """Objectness is pulled to the IoU instead of 1."""
    forced: bool = False
    """A cell's second box takes the small objects, and its first the others."""
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    coord_scale: float = 1.0


class Cells(NamedTuple):
    """The three runs of the layer's values, each (N, cells, ...). A cell's boxes share a class."""

    classes: Tensor
    objectness: Tensor
    boxes: Tensor

    @classmethod
    def of(cls, flat: Tensor, cells: int, boxes: int) -> Self:
        runs = flat.tensor_split([-5 * cells * boxes, -4 * cells * boxes], 1)
        shapes = (cells, runs[0].shape[1] // cells), (cells, boxes), (cells, boxes, 4)
        return cls(*(run.unflatten(1, shape) for run, shape in zip(runs, shapes, strict=True)))

    def flattened(self) -> Tensor:
        return torch.cat([run.flatten(1) for run in self], 1)


def detection_delta(outputs: Cells, truth: Tensor, rules: DetectionRules) -> Cells:
    classes, boxes = outputs.classes.shape[-1], outputs.objectness.shape[-1]
    occupied, kind, goal = _truth_by_cell(truth, classes, rules.side)

    centre, size = outputs.boxes.split(2, -1)
    predicted = torch.cat([centre / rules.side, size.square() if rules.sqrt else size], -1)
    true_box = torch.cat([goal[..., :2] / rules.side, goal[..., 2:]], -1)[:, :, None]
    overlap = iou(predicted, true_box)
    if rules.forced:
        best = (area(goal[..., 2:]) < _SMALL_AREA).long()
    else:  # the box that overlaps most answers for the truth, or else the nearest
        best = overlap.where(overlap > 0, -(predicted - true_box).norm(dim=-1)).argmax(-1)
    answers = one_hot(best, boxes) & occupied

    if rules.sqrt:
        goal = torch.cat([goal[..., :2], goal[..., 2:].sqrt()], -1)
    sure = rules.object_scale * ((overlap if rules.rescore else 1) - outputs.objectness)
    return Cells(
        rules.class_scale * (one_hot(kind, classes).float() - outputs.classes) * occupied,
        sure.where(answers, -rules.noobject_scale * outputs.objectness),
        rules.coord_scale * (goal[:, :, None] - outputs.boxes) * answers[..., None],
    )


def _truth_by_cell(truth: Tensor, classes: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a cell has a truth, then its first one's class and box, placed within the cell."""
    valid = mask_truths(truth, classes) & (truth[..., 2:4] >= _SMALLEST_SIDE).all(-1)
    place = (truth[..., :2] * side).long().clamp(0, side - 1)
    claims = Assignments(place[..., 1] * side + place[..., 0], truth, valid, side**2)
    rows = torch.cat([truth[..., :2] * side - place, truth[..., 2:]], -1)
    first = claims.sum_by_slot(rows, claims.first())
    return claims.any_by_slot(valid)[..., None], first[..., 4].long(), first[..., :4]
