"""The task-aligned loss equals a plain loop over its definition, and trains a detector."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.launches import launching
from support.projects import cfg_text
from support.recordings import error
from torch._subclasses import FakeTensorMode

import dusknet
from dusknet.errors import DusknetError
from dusknet.model.head_filters import find_head_filters
from dusknet.ops.boxes import distance_penalty, iou
from dusknet.ops.grid import Grid
from dusknet.ops.losses.task_aligned import HeadLogits, TaskAlignedRules, task_aligned_loss

WIDTH, HEIGHT = 64, 48
CONV = "[convolutional] batch_normalize=1 filters=16 size=3 pad=1 activation=leaky"
LINEAR = "[convolutional] size=1 activation=linear filters={}".format
YOLO = "[yolo] classes=2 num=3 anchors=16,16,24,32,32,24 assigner=task_aligned"


def build(tmp_path, first="", second="", batch=2):
    (tmp_path / "a.cfg").write_text(
        cfg_text(
            f"[net] width={WIDTH} height={HEIGHT} channels=3 batch={batch} adam=1 decay=0 "
            "learning_rate=0.01 policy=linear max_batches=300",
            *(f"{CONV} stride=2", f"{CONV} stride=2"),
            *(LINEAR(4), "[route] layers=1", LINEAR(3), "[route] layers=2,4"),
            f"{YOLO} mask=0 scale_x_y=8 {first}",
            *("[route] layers=1", f"{CONV} stride=2", LINEAR(14)),
            f"{YOLO} mask=1,2 scale_x_y=3 {second}",
        )
    )
    return dusknet.Network.from_cfg(tmp_path / "a.cfg")


def random_truth(count):
    truth = torch.rand(2, count, 5) * torch.tensor([1, 1, 0.6, 0.6, 2])
    truth[..., 4].floor_()
    truth[0, -1] = truth[0, 0]  # Two truths contest every one of their positions.
    truth[1, count // 2, 0] = 0  # The rows after this one do not count.
    return truth


def list_predictions(net, outputs, image):
    """Yield each anchor position's cell centre, radius, box and scores, in pixels."""
    pixels = torch.tensor([WIDTH, HEIGHT] * 2)
    for head, output in zip(net.heads.values(), outputs, strict=True):
        boxes, objectness, scores = (each[image] for each in head.decode(output, (HEIGHT, WIDTH)))
        stride, (rows, columns) = WIDTH / output.shape[3], output.shape[2:]
        radius = stride * min(3, head.options.scale_x_y / 2)
        for n, (row, column, _) in enumerate(product(range(rows), range(columns), head.mask)):
            centre = stride * torch.tensor([column + 0.5, row + 0.5])
            yield centre, radius, boxes[n] * pixels, objectness[n], scores[n]


def loss_by_definition(net, x, truth):
    outputs, total, qualities, objectness_losses = net(x), 0, 0, []
    for image, rows in enumerate(truth * torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT, 1])):
        centres, radii, boxes, objectness, scores = zip(
            *list_predictions(net, outputs, image), strict=True
        )
        owners = {}
        for number, row in enumerate(rows):
            if row[0] == 0:
                break
            candidates = []
            for n, centre in enumerate(centres):
                if (
                    (centre - row[:2]).abs() <= (row[2:4].clamp(min=8) / 2).clamp(max=radii[n])
                ).all():
                    overlap, score = iou(boxes[n], row[:4]).item(), scores[n][int(row[4])].item()
                    candidates.append((score**0.5 * overlap**6, overlap, n))
            for alignment, overlap, n in sorted(candidates)[-13:]:
                owners[n] = max(owners.get(n, ()), (overlap, number, alignment))
        wanted = torch.zeros(len(scores), 2)
        for n, (_, number, alignment) in owners.items():
            overlaps, _, alignments = zip(
                *(x for x in owners.values() if x[1] == number), strict=True
            )
            quality, box = alignment / max(alignments) * max(overlaps), rows[number, :4]
            wanted[n, int(rows[number, 4])] = quality
            total += 12 * quality * (1 - iou(boxes[n], box) + distance_penalty(boxes[n], box))
        total += 0.75 * F.binary_cross_entropy(torch.stack(scores), wanted, reduction="sum")
        qualities += wanted.sum()
        objectness_losses += [-torch.stack(objectness).log().mean()]
    return len(x) * total / max(1, qualities) + sum(objectness_losses)


@pytest.mark.parametrize("seed", range(3))
def test_equals_a_loop_over_the_definition(tmp_path, any_path, monkeypatch, seed):
    torch.manual_seed(seed)
    net, x, truth = build(tmp_path), torch.rand(2, 3, HEIGHT, WIDTH), random_truth(6)
    for index in 2, 4, 9:
        net.layers[index].weight.data.normal_(std=0.2)
        net.layers[index].bias.data.zero_()
    with monkeypatch.context() as patch:
        patch.setenv("DUSKNET_KERNELS", "plain")
        expected = loss_by_definition(net, x, truth)
    gradients = torch.autograd.grad(expected, list(net.parameters()))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss = net.to(any_path).loss(x.to(any_path), truth.to(any_path))
        loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for parameter, gradient in zip(net.parameters(), gradients, strict=True):
        torch.testing.assert_close(parameter.grad.cpu(), gradient, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "classes", "dtype"),
    [
        ("iou", 1, torch.float32),
        ("giou", 19, torch.float32),
        ("diou", 7, torch.float16),
        ("ciou", 2, torch.float32),
    ],
)
def test_the_triton_kernels_equal_the_reference(triton_device, kind, classes, dtype):
    from dusknet.kernels.triton import task_aligned as kernels

    shapes = [(9, 13, 1, 8.0), (5, 7, 3, 2.5), (1, 2, 1, 8.0)]
    xs = [torch.randn(2, count * (5 + classes), *size).to(dtype) for *size, count, _ in shapes]
    anchors, truth = [0.1 + torch.rand(count, 2) / 3 for *_, count, _ in shapes], random_truth(8)
    truth[..., 4] = torch.randint(classes, (2, 8))

    def compute(device, precision):
        inputs = [x.to(device, copy=True).requires_grad_() for x in xs]
        heads = [
            HeadLogits(x, Grid(rows, columns, own.to(device, precision)), scale)
            for x, own, (rows, columns, _, scale) in zip(inputs, anchors, shapes, strict=True)
        ]
        rules = TaskAlignedRules(iou_loss=kind)
        loss = task_aligned_loss(heads, truth.to(device, precision), (72, 104), rules)
        return loss, *torch.autograd.grad(3 * loss, inputs)

    with launching(kernels._assign, kernels._scale_targets, kernels._compute_loss):
        got = compute(triton_device, torch.float32)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-3
    pairs = zip(got, compute("cpu", torch.float64), strict=True)
    assert all(error(*pair) < tolerance for pair in pairs)


@pytest.mark.filterwarnings("ignore:overflow encountered")  # Triton's interpreter uses NumPy.
@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize("bias", [-200, 200])
def test_stays_finite_with_wild_outputs_and_empty_images(tmp_path, any_path, kind, bias):
    net, truth = build(tmp_path, *[f"iou_loss={kind}"] * 2), random_truth(3)
    truth[1], truth[0, 1, 2:4] = 0, 0
    net.layers[2].bias.data.fill_(bias)
    x = torch.rand(2, 3, HEIGHT, WIDTH, device=any_path)
    net.to(any_path).loss(x, truth.to(any_path)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


def test_heads_start_with_objectness_1_and_low_scores(tmp_path):
    net = build(tmp_path)
    filters = [(net.layers.index(layer), n) for layer, n in find_head_filters(net.layers, 6)]
    assert filters == [(2, 0), (2, 1), (2, 2), (2, 3), (4, 0), (4, 1), (4, 2)]
    _, objectness, scores = net.decode(net(torch.rand(2, 3, HEIGHT, WIDTH)))
    assert objectness.min() > 0.9999 and 0.0003 < scores.sum(-1).median() < 0.003


def test_learns_to_find_a_box(tmp_path, device):
    net = build(tmp_path).to(device)
    x, truth = torch.zeros(2, 3, HEIGHT, WIDTH), torch.zeros(2, 2, 5)
    # The receptive field is smaller than a box, so a texture must tell the box's cells apart.
    x[0, 0, 12:24, 8:24], x[1, 1, 24:42, 36:48] = torch.rand(12, 16), torch.rand(18, 12)
    truth[:, 0] = torch.tensor([[16, 18, 16, 12, 0], [42, 33, 12, 18, 1]])
    truth[..., :4] /= torch.tensor([WIDTH, HEIGHT] * 2)
    trainer = dusknet.Trainer(net)
    for _ in range(300):
        trainer.step(x, truth)
    boxes, objectness, scores = (each.cpu() for each in net.decode(net(x.to(device))))
    for image in range(2):
        position, class_id = divmod(int((objectness[..., None] * scores)[image].argmax()), 2)
        assert class_id == image and iou(boxes[image, position], truth[image, 0, :4]) > 0.8


def test_never_reads_a_tensor_on_the_host(tmp_path):
    """A fake tensor has no values, so any host sync or data-dependent shape would raise."""
    net = build(tmp_path)
    with FakeTensorMode(allow_non_fake_inputs=True):
        net.loss(torch.empty(2, 3, HEIGHT, WIDTH), torch.empty(2, 4, 5)).backward()
    assert all(parameter.grad is not None for parameter in net.parameters())


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("top_k=5", "", "needs the same assigner, loss options and classes"),
        ("focal_loss=1", "focal_loss=1", "focal_loss does not apply"),
        ("iou_loss=mse", "iou_loss=mse", "iou_loss"),
    ],
)
def test_options_that_do_not_apply_are_refused(tmp_path, first, second, cause):
    with pytest.raises(DusknetError, match=rf"a\.cfg:\d+: .*{cause}"):
        build(tmp_path, first, second).check_trainable()
