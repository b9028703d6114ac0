"""The loss of a [detection] layer, YOLOv1's head. `_assign_truths` assigns truths to cells."""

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
    """If set, the network predicts the square roots of a box's width and height."""
    rescore: bool = False
    """If set, the target for objectness is the box's IoU with its truth instead of 1."""
    forced: bool = False
    """If set, a cell's second box learns the small objects, and its first box the large ones."""
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    coord_scale: float = 1.0


class Cells(NamedTuple):
    """The layer's output as three (N, cells, ...) tensors. A cell's boxes share class scores."""

    classes: Tensor
    objectness: Tensor
    boxes: Tensor

    @classmethod
    def of(cls, flat: Tensor, cells: int, boxes: int) -> Self:
        parts = flat.tensor_split([-5 * cells * boxes, -4 * cells * boxes], 1)
        shapes = (cells, parts[0].shape[1] // cells), (cells, boxes), (cells, boxes, 4)
        return cls(*(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)))

    def flatten(self) -> Tensor:
        return torch.cat([part.flatten(1) for part in self], 1)


def detection_delta(outputs: Cells, truth: Tensor, rules: DetectionRules) -> Cells:
    classes, boxes = outputs.classes.shape[-1], outputs.objectness.shape[-1]
    occupied, class_id, target = _assign_truths(truth, classes, rules.side)

    centre, size = outputs.boxes.split(2, -1)
    predicted = torch.cat([centre / rules.side, size.square() if rules.sqrt else size], -1)
    true_box = torch.cat([target[..., :2] / rules.side, target[..., 2:]], -1)[:, :, None]
    overlap = iou(predicted, true_box)
    if rules.forced:
        best = (area(target[..., 2:]) < _SMALL_AREA).long()
    else:
        # The box with the best IoU learns the truth. If no box overlaps it, the nearest one does.
        best = overlap.where(overlap > 0, -(predicted - true_box).norm(dim=-1)).argmax(-1)
    responsible = one_hot(best, boxes) & occupied

    if rules.sqrt:
        target = torch.cat([target[..., :2], target[..., 2:].sqrt()], -1)
    object_delta = rules.object_scale * ((overlap if rules.rescore else 1) - outputs.objectness)
    return Cells(
        rules.class_scale * (one_hot(class_id, classes).float() - outputs.classes) * occupied,
        object_delta.where(responsible, -rules.noobject_scale * outputs.objectness),
        rules.coord_scale * (target[:, :, None] - outputs.boxes) * responsible[..., None],
    )


def _assign_truths(truth: Tensor, classes: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return which cells have a truth, and the class id and box of each cell's first truth."""
    valid = mask_truths(truth, classes) & (truth[..., 2:4] >= _SMALLEST_SIDE).all(-1)
    cell = (truth[..., :2] * side).long().clamp(0, side - 1)
    assigned = Assignments(cell[..., 1] * side + cell[..., 0], truth, valid, side**2)
    rows = torch.cat([truth[..., :2] * side - cell, truth[..., 2:]], -1)  # x, y within the cell.
    first = assigned.sum_by_position(rows, assigned.first())
    return assigned.any_by_position(valid)[..., None], first[..., 4].long(), first[..., :4]
