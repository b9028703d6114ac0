import pytest
import torch

from dusknet.kernels.cpu.suppress import suppress
from dusknet.ops.boxes import distance_penalty, iou
from dusknet.ops.nms import nms


@pytest.mark.parametrize("beta", [None, 0.6])
@pytest.mark.parametrize(("count", "groups"), [(0, 1), (1, 1), (700, 1), (2500, 3), (600, 200)])
def test_equals_one_box_at_a_time(device, count, groups, beta):
    boxes = torch.rand(count, 4) * torch.tensor([1, 1, 0.1, 0.1]) + 0.1
    scores, group = torch.rand(count), torch.randint(groups, (count,))
    overlap = iou(boxes[:, None], boxes[None])
    if beta:
        overlap -= distance_penalty(boxes[:, None], boxes[None]) ** beta
    clashes = (overlap > 0.45) & (group[:, None] == group)
    want = []
    for box in scores.argsort(descending=True, stable=True).tolist():
        if not clashes[box, want].any():
            want.append(box)
    got = nms(boxes.to(device), scores.to(device), group.to(device), 0.45, beta)
    assert sorted(got.tolist()) == sorted(want)
    assert sorted(nms(boxes, scores, group, 0.45, beta, suppress).tolist()) == sorted(want)


def test_the_cpu_kernel_keeps_boxes_without_an_area_as_pytorch_does():
    boxes = torch.tensor([[0.5, 0.5, 0, 0]] * 2 + [[0.5, 0.5, 0.2, 0.2]] * 2)
    arguments = boxes, torch.arange(4.0, 0, -1), torch.zeros(4, dtype=torch.long), 0.45, None
    assert nms(*arguments, suppress).tolist() == nms(*arguments).tolist() == [0, 1, 2]
