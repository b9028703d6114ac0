import pytest
import torch
from support.launches import launching
from support.projects import network_from
from support.recordings import error

from dusknet.model.layers.base import LossContext

ROWS, COLUMNS = 7, 9


def head(folder, options, classes=3, dialect=None):
    lines = "\n".join(options.split())
    cfg = (
        f"[net]\nwidth={COLUMNS}\nheight={ROWS}\nchannels={3 * (classes + 5)}\n[yolo]\nnum=4\n"
        f"mask=3,0,2\nanchors=1,1, 2,3, 3,2, 4,4\nclasses={classes}\n{lines}"
    )
    return network_from(folder, cfg, dialect=dialect).layers[0]


def crowded_truth(classes):
    """Return three images' truths: a full list crowded into few cells, a short list and none."""
    truth = torch.rand(3, 12, 5) * torch.tensor([0.2, 0.3, 0.5, 0.6, classes]) + 0.02
    truth[..., 4] = truth[..., 4].floor()
    truth[1, :, :2] += 0.65
    truth[1, 0, :2] = 1  # This centre lies on the image's far edge.
    truth[1, 1, 4] = classes  # This class id is out of range.
    truth[1, 5, 0] = truth[2, 0, 0] = 0  # An x of 0 ends the list, so later rows are ignored.
    return truth


@pytest.mark.parametrize(
    ("options", "classes", "dialect"),
    [
        ("", 3, None),
        ("", 1, "pjreddie"),
        ("iou_loss=iou iou_thresh=0.2 ignore_thresh=0.2", 3, None),
        ("iou_loss=giou focal_loss=1 obj_normalizer=2", 3, None),
        ("iou_loss=diou max_delta=2 counters_per_class=9,1,6 cls_normalizer=0.5", 3, None),
        ("iou_loss=ciou iou_thresh=0.2 scale_x_y=1.2 label_smooth_eps=0.1", 80, None),
        ("iou_loss=ciou new_coords=1 scale_x_y=2 objectness_smooth=1 ignore_thresh=0.1", 3, None),
        ("new_coords=1 iou_thresh=0.3 iou_thresh_kind=ciou", 3, None),
    ],
)
def test_kernel_equals_the_reference(
    triton_device, tmp_path, monkeypatch, options, classes, dialect
):
    from dusknet.kernels.triton import yolo_delta as kernels

    layer = head(tmp_path, options, classes, dialect).to(triton_device)
    x = torch.randn(3, 3 * (classes + 5), ROWS, COLUMNS, device=triton_device)
    x = x.sigmoid() if "new_coords" in options else x
    arguments = x, crowded_truth(classes).to(triton_device), LossContext((ROWS, COLUMNS), None)
    with launching(kernels._yolo_delta):
        got = layer.delta(*arguments)
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    for ours, reference in zip(got, layer.delta(*arguments), strict=True):
        assert error(ours, reference) <= 1e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns in Triton's interpreter.
def test_an_overflowing_box_gives_a_finite_delta(any_path, tmp_path):
    layer = head(tmp_path, "iou_loss=ciou").to(any_path)
    x = torch.full((3, 24, ROWS, COLUMNS), 200.0, device=any_path)
    delta, cost = layer.delta(x, crowded_truth(3).to(any_path), LossContext((ROWS, COLUMNS), None))
    assert delta.isfinite().all() and cost.isfinite()
