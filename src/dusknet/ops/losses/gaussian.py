"""The outputs and the loss of a [Gaussian_yolo] layer. It assigns truths as yolo.py does."""

import math

import torch
from torch import Tensor

from dusknet.ops.boxes import area
from dusknet.ops.grid import Grid
from dusknet.ops.losses.assign import Assignments, pick
from dusknet.ops.losses.iou import iou_delta
from dusknet.ops.losses.yolo import YoloRules, compute_deltas, yolo_outputs

_WIDENING = 0.3  # Darknet adds this to the standard deviation in the Gaussian's denominator.
_MIN_DENSITY = 1e-9


def split_deviations(entries: Tensor) -> tuple[Tensor, Tensor]:
    """Separate the usual [yolo] outputs from the standard deviations of x, y, w and h."""
    return torch.cat([entries[..., :8:2], entries[..., 8:]], -1), entries[..., 1:8:2]


def gaussian_outputs(logits: Tensor, scale_x_y: float) -> Tensor:
    outputs, deviations = split_deviations(logits)
    outputs = yolo_outputs(outputs, scale_x_y, new_coords=False)
    box = _interleave(outputs[..., :4], deviations.to(outputs.dtype).sigmoid())
    return torch.cat([box, outputs[..., 4:]], -1)


def gaussian_delta(
    logits: Tensor,
    truth: Tensor,
    matches: Tensor,
    grid: Grid,
    class_weights: Tensor,
    rules: YoloRules,
    deviation_weight: float,
) -> Tensor:
    entries = gaussian_outputs(grid.to_positions(logits), rules.scale_x_y)
    outputs, deviations = split_deviations(entries)
    boxes = grid.decode(outputs)

    def box_delta(assigned: Assignments) -> Tensor:
        """Return the gradient of the truth's log-likelihood, damped if the likelihood is tiny."""
        mean = pick(outputs[..., :4], assigned.position)
        deviation = pick(deviations, assigned.position)
        score = (grid.encode(assigned.truth, assigned.position) - mean) / deviation
        density = (-score.square() / 2).exp() / (math.sqrt(math.tau) * (deviation + _WIDENING))
        scale = 1 - area(assigned.truth[..., 2:4])[..., None] / 2
        scale = scale * density / (density + _MIN_DENSITY)
        of_deviation = scale * (score.square() / deviation - 1 / (deviation + _WIDENING))
        if rules.iou_loss == "mse":
            of_mean = scale * score / deviation
        else:
            of_mean = iou_delta(pick(boxes, assigned.position), assigned.truth, rules.iou_loss)
            of_mean[..., 2:] *= mean[..., 2:].exp()
        gain = rules.iou_normalizer * class_weights[assigned.class_id][..., None]
        delta = _interleave(gain * of_mean, deviation_weight * of_deviation).nan_to_num(0, 0, 0)
        delta = delta.clamp(-rules.max_delta, rules.max_delta)
        return assigned.sum_by_position(delta, assigned.valid)

    box, rest, _ = compute_deltas(
        outputs, boxes, truth, matches, grid, class_weights, rules, box_delta
    )
    return grid.from_positions(torch.cat([box, rest], -1))


def _interleave(means: Tensor, deviations: Tensor) -> Tensor:
    return torch.stack([means, deviations], -1).flatten(-2)
