"""The distillation losses."""

import pytest
import torch

from dusknet.ops.grid import Grid
from dusknet.ops.losses import distillation
from dusknet.ops.losses.distillation import compare_features, standardize_features
from dusknet.ops.losses.task_aligned import HeadLogits, TaskAlignedRules, decode_heads


def make_heads(logits):
    return [HeadLogits(logits, Grid(4, 5, torch.tensor([[0.5, 0.4]])), 4)]


def test_descending_the_detection_loss_reaches_the_teachers_boxes_and_scores():
    boxes, logits = decode_heads(make_heads(torch.randn(2, 8, 4, 5) / 4), torch.float32)
    scores, own = logits[..., 1:].sigmoid(), torch.zeros(2, 8, 4, 5, requires_grad=True)
    optimizer = torch.optim.Adam([own])
    for rate in torch.linspace(0.05, 0, 150).tolist():
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        distillation.compare_detections(
            make_heads(own), boxes, scores, TaskAlignedRules()
        ).backward()
        optimizer.step()
    own_boxes, own_logits = decode_heads(make_heads(own.detach()), torch.float32)
    torch.testing.assert_close(own_boxes, boxes, atol=0.01, rtol=0)
    torch.testing.assert_close(own_logits[..., 1:].sigmoid(), scores, atol=0.01, rtol=0)


def test_boxes_do_not_count_where_the_teacher_sees_nothing():
    own = torch.randn(2, 8, 4, 5, requires_grad=True)
    targets = torch.rand(2, 20, 4), torch.zeros(2, 20, 3)
    distillation.compare_detections(make_heads(own), *targets, TaskAlignedRules()).backward()
    assert not own.grad[:, :5].any() and (own.grad[:, 5:] > 0).all()


def test_classifiers_agree_if_their_logits_differ_by_a_constant():
    logits = torch.randn(4, 6, 1, 1)
    assert distillation.compare_classes(logits + 3, logits) == pytest.approx(0, abs=1e-6)
    assert distillation.compare_classes(-logits, logits) > 0.1


@pytest.mark.parametrize(("known", "unexplained"), [(8, 0), (6, 0.25), (0, 1)])
def test_the_feature_loss_is_the_unexplained_variance(device, known, unexplained):
    teacher, noise = torch.randn(2, 2, 8, 190, 180, device=device)
    mixing = torch.linalg.qr(torch.randn(known + 3, known + 3)).Q.to(device)
    student = torch.einsum(
        "nchw,cd->ndhw", torch.cat([teacher[:, :known], noise[:, :3]], 1), mixing
    )
    loss = compare_features(5 * student + 2, standardize_features(teacher))
    assert float(loss) == pytest.approx(unexplained, abs=0.01)


def test_the_foreground_surrounds_the_teachers_detections_in_every_head():
    coarse = HeadLogits(torch.empty(0), Grid(2, 4, torch.ones(2, 2)), 4)
    fine = HeadLogits(torch.empty(0), Grid(4, 8, torch.ones(1, 2)), 4)
    scores = torch.zeros(2, 16 + 32, 3)
    scores[0, 1, 2] = 0.5  # This is the second anchor of the coarse grid's first cell.
    scores[1, -1, 0] = 0.25
    want = torch.zeros(2, 1, 4, 8)
    want[0, 0, :3, :3], want[1, 0, -2:, -2:] = 0.5, 0.25
    assert torch.equal(distillation.find_foreground([coarse, fine], scores), want)


def test_errors_on_objects_cost_more_than_those_on_the_background(device):
    teacher = torch.randn(2, 8, 190, 180, device=device)
    student, foreground = teacher.clone(), torch.zeros(2, 1, 380, 360, device=device)
    student[:, :, :19].normal_()
    foreground[:, :, :38] = 0.7
    on_objects, unweighted, on_background = (
        compare_features(student, standardize_features(teacher), each)
        for each in (foreground, None, foreground.flip(2))
    )
    assert on_objects > 3 * unweighted > 9 * on_background


@pytest.mark.parametrize("foreground", [None, torch.zeros(2, 1, 6, 6)])
def test_constant_and_repeated_channels_give_a_finite_gradient(foreground):
    student = torch.randn(2, 1, 3, 3).repeat(1, 40, 1, 1)
    student[:, 0] = 1
    teacher = standardize_features(torch.randn(2, 5, 3, 3))
    compare_features(student.requires_grad_(), teacher, foreground).backward()
    assert student.grad.isfinite().all() and student.grad.any()
