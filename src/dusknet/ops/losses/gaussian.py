"""The outputs and the delta of a [Gaussian_yolo] layer."""

import math

import torch
from torch import Tensor

from dusknet.ops.boxes import area
from dusknet.ops.grid import Grid
from dusknet.ops.losses.assign import Assignments, pick
from dusknet.ops.losses.iou import iou_delta
from dusknet.ops.losses.yolo import YoloRules, slot_deltas, yolo_outputs

_WIDENING = 0.3  # added to a deviation where it divides the density
_LEAST_DENSITY = 1e-9


def part_deviations(slots: Tensor) -> tuple[Tensor, Tensor]:
    """A slot's entries as [yolo] has them, and the deviations of its x, y, w and h."""
    return torch.cat([slots[..., :8:2], slots[..., 8:]], -1), slots[..., 1:8:2]


def gaussian_outputs(logits: Tensor, scale_x_y: float) -> Tensor:
    plain, deviations = part_deviations(logits)
    plain = yolo_outputs(plain, scale_x_y, new_coords=False)
    box = _interleaved(plain[..., :4], deviations.to(plain.dtype).sigmoid())
    return torch.cat([box, plain[..., 4:]], -1)


def gaussian_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    deviation_weight: float,
) -> Tensor:
    outputs, deviations = part_deviations(gaussian_outputs(grid.to_slots(logits), rules.scale_x_y))
    boxes = grid.decode(outputs)

    def box_delta(claims: Assignments) -> Tensor:
        """The gradient of the truth's log-likelihood, which fades where that is hopeless."""
        mean, deviation = pick(outputs[..., :4], claims.slot), pick(deviations, claims.slot)
        score = (grid.encode(claims.truth, claims.slot) - mean) / deviation
        density = (-score.square() / 2).exp() / (math.sqrt(math.tau) * (deviation + _WIDENING))
        scale = 1 - area(claims.truth[..., 2:4])[..., None] / 2
        scale = scale * density / (density + _LEAST_DENSITY)
        of_deviation = scale * (score.square() / deviation - 1 / (deviation + _WIDENING))
        if rules.iou_loss == "mse":
            of_mean = scale * score / deviation
        else:
            of_mean = iou_delta(pick(boxes, claims.slot), claims.truth, rules.iou_loss)
            of_mean[..., 2:] *= mean[..., 2:].exp()
        gain = rules.iou_normalizer * class_weights[claims.kind][..., None]
        delta = _interleaved(gain * of_mean, deviation_weight * of_deviation).nan_to_num(0, 0, 0)
        return claims.sum_by_slot(delta.clamp(-rules.max_delta, rules.max_delta), claims.valid)

    box, rest, _ = slot_deltas(
        outputs, boxes, truth, matches, grid, class_weights, rules, box_delta
    )
    return grid.from_slots(torch.cat([box, rest], -1))


def _interleaved(means: Tensor, deviations: Tensor) -> Tensor:
    return torch.stack([means, deviations], -1).flatten(-2)
