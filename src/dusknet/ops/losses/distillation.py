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


def standardize_features(x: Tensor) -> Tensor:
    """Return feature maps as (pixels, channels), with a mean of 0 and a variance of 1 in each."""
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
    # The step is made odd, because an even one would take the same columns of every row.
    step = (len(pixels) // _SAMPLED_PIXELS) | 1
    return F.batch_norm(to_full_precision(pixels[::step]).contiguous(), None, None, training=True)


def compare_features(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the fraction of the teacher's variance that the student's features do not explain.

    The two have different channels, so a linear adapter maps one onto the other, as in FitNets
    (Romero et al., 2015). Here the best adapter is solved for in each batch, by ridge regression,
    so there is none to train or to save. Being at its optimum, it needs no gradient either.
    """
    with torch.no_grad():
        covariance = student.T @ student / len(student)
        covariance.diagonal().add_(_RIDGE)
        lower, _ = torch.linalg.cholesky_ex(covariance)  # Plain `cholesky` would wait for the GPU.
        intermediate = torch.linalg.solve_triangular(
            lower, student.T @ teacher / len(student), upper=False
        )
        adapter = torch.linalg.solve_triangular(lower.T, intermediate, upper=True)
    return F.mse_loss(student @ adapter, teacher)
