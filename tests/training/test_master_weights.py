"""Whole steps with the training kernels and master weights, compared with PyTorch's in fp32."""

import pytest
import torch
from support.projects import cfg_text, network_from

from dusknet.training.trainer import Trainer

CONV = "[convolutional] batch_normalize=1 pad=1 activation=mish size={} filters={}".format
NET = "[net] batch=4 subdivisions=2 width=8 height=6 channels=3 learning_rate=0.001"
HEAD = "[convolutional] filters=7 activation=linear", "[yolo] anchors=3,3 num=1 classes=2"
LAYERS = (
    *(CONV(3, 32), CONV(1, 32), "[shortcut] from=0"),
    *(CONV(1, 32), CONV(1, 32) + " share_index=3", "[route] layers=2,4"),
)


def train(folder, device, precision, sizes, layers=LAYERS):
    """Return the momentum of each parameter, which is a weighted sum of its gradients."""
    torch.manual_seed(0)
    net = network_from(folder, cfg_text(NET, *layers, *HEAD)).to(device)
    trainer = Trainer(net, precision=precision)
    for size in sizes:
        trainer.step(torch.rand(4, 3, *size), torch.rand(4, 2, 5) / 2 + 0.1)
    return trainer.get_state()["moments"]


def check(folder, device, monkeypatch, *arguments):
    got = train(folder, device, "fp16", *arguments)
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    want = train(folder, device, "fp32", *arguments)
    assert max((a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)) < 0.02


def test_gradients_accumulate_over_micro_batches(tmp_path, triton_device, monkeypatch):
    check(tmp_path, triton_device, monkeypatch, [(4, 6)])


@pytest.mark.gpu
def test_a_graph_is_captured_for_a_size_that_needs_other_tiles(tmp_path, monkeypatch):
    layers = *LAYERS, CONV(3, 32) + " stride=2", CONV(3, 160)
    check(tmp_path, "cuda", monkeypatch, [(8, 8), (8, 8), (320, 256), (8, 8)], layers)


@pytest.mark.gpu
def test_the_second_stream_gives_the_same_result_every_time(tmp_path):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        first, second = (train(tmp_path, "cuda", "fp16", [(96, 128)] * 5) for _ in range(2))
    assert all(map(torch.equal, first, second))
