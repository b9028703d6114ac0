"""The losses that pull a student's scores, boxes and features towards those of a teacher."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.ops.boxes import iou
from dusknet.ops.losses.task_aligned import HeadLogits, TaskAlignedRules, decode_heads

_TEMPERATURE = 2
_SAMPLED_PIXELS = 1 << 15  # A larger batch of feature maps is sampled, to save time.
_RIDGE = 0.01
_UNIFORM_SHARE = 0.2  # This fraction of the pixels' total weight is spread evenly over them.


def compare_detections(
    heads: Sequence[HeadLogits], boxes: Tensor, scores: Tensor, rules: TaskAlignedRules
) -> Tensor:
    """Return the task-aligned loss with a teacher's boxes and scores as every position's targets.

    `boxes` is (N, positions, 4) and `scores` is (N, positions, classes). The teacher's highest
    score at a position weights its box, as the quality of an assignment does for a true box.
    """
    own_boxes, logits = decode_heads(heads, scores.dtype)
    quality = scores.amax(2)
    box_loss = ((1 - iou(own_boxes, boxes)) * quality).sum()
    class_loss = F.binary_cross_entropy_with_logits(logits[..., 1:], scores, reduction="sum")
    total = rules.iou_normalizer * box_loss + rules.cls_normalizer * class_loss
    return total / quality.sum().clamp(min=len(scores))


def compare_classes(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the divergence of two classifiers' softened probabilities (Hinton et al., 2015)."""
    student, teacher = (
        (to_full_precision(each).flatten(1) / _TEMPERATURE).log_softmax(1)
        for each in (logits, teacher_logits)
    )
    return _TEMPERATURE**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def find_foreground(heads: Sequence[HeadLogits], scores: Tensor) -> Tensor:
    """Return the teacher's highest score in or beside each cell of the finest grid.

    `scores` is (N, positions, classes), and the result is (N, 1, rows, columns).
    """
    grids = [head.grid for head in heads]
    by_head = scores.split([grid.positions for grid in grids], 1)
    finest = max((grid.rows, grid.columns) for grid in grids)
    maps = [
        F.interpolate(grid.from_positions(own).amax(1, keepdim=True), finest)
        for grid, own in zip(grids, by_head, strict=True)
    ]
    return F.max_pool2d(torch.stack(maps).amax(0), 3, stride=1, padding=1)


def standardize_features(x: Tensor) -> Tensor:
    """Return feature maps as (pixels, channels), with a mean of 0 and a variance of 1 in each."""
    return F.batch_norm(to_full_precision(_sample_pixels(x)), None, None, training=True)


def compare_features(maps: Tensor, teacher: Tensor, foreground: Tensor | None = None) -> Tensor:
    """Return the fraction of the teacher's variance that the student's feature maps do not explain.

    `teacher` comes from `standardize_features`. With `foreground`, the pixels on objects count for
    more, as a small network would otherwise spend most of its capacity on the background.

    The networks have different channels, so a linear adapter maps one onto the other, as in FitNets
    (Romero et al., 2015). Here the best adapter is solved for in each batch, by ridge regression,
    so there is none to train or to save. The adapter minimises the loss, so the gradient through it
    is nearly zero, and is not computed.
    """
    student = standardize_features(maps)
    if foreground is not None:
        root_weights = _weigh_pixels(foreground, (maps.shape[2], maps.shape[3])).sqrt()
        student, teacher = student * root_weights, teacher * root_weights
    with torch.no_grad():
        covariance = student.T @ student / len(student)
        covariance.diagonal().add_(_RIDGE)
        lower, _ = torch.linalg.cholesky_ex(covariance)  # Plain `cholesky` would wait for the GPU.
        intermediate = torch.linalg.solve_triangular(
            lower, student.T @ teacher / len(student), upper=False
        )
        adapter = torch.linalg.solve_triangular(lower.T, intermediate, upper=True)
    return F.mse_loss(student @ adapter, teacher)


def _weigh_pixels(foreground: Tensor, size: tuple[int, int]) -> Tensor:
    """Return a column of weights for the sampled pixels of a feature map of this size."""
    scores = _sample_pixels(F.adaptive_max_pool2d(foreground, size))
    return _UNIFORM_SHARE + (1 - _UNIFORM_SHARE) * scores / scores.mean().clamp(min=1e-4)


def _sample_pixels(x: Tensor) -> Tensor:
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
    # An odd step seldom divides the width, so the rows are sampled at different columns.
    return pixels[:: (len(pixels) // _SAMPLED_PIXELS) | 1].contiguous()
