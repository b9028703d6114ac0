"""The lsd commands, on the cfg files that come with dusknet, and the other picture makers."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.projects import cfg_text

from dusknet import Network
from dusknet.formats.images import read_image
from dusknet.formats.weights import read_weights
from dusknet.tasks.adversarial import interpolate_noise

IMAGE = "images/0.png"


@pytest.fixture
def shipped(project, run):
    names = [line.split()[0] for line in run("cfg").out.splitlines()]
    assert run("cfg", *names).code == 0


@pytest.mark.parametrize(
    ("line", "generator", "critic", "batch"),
    [
        ("train2 colorizer.cfg critic.cfg -file list.txt", "colorizer", "critic", 32),
        (
            "train3 features.cfg - stylizer.cfg - critic.cfg -file images -style list.txt",
            "stylizer",
            "critic",
            16,
        ),
        ("traingan gan.cfg - gan-critic.cfg -file images", "gan", "gan-critic", 64),
    ],
)
def test_training_saves_both_networks_and_samples(
    shipped, run, device, line, generator, critic, batch
):
    result = run(f"lsd {line} -b 3 -backup runs -device {device}")
    assert result.code == 0 and result.err.count("\n") == result.err.count("random filters")
    assert re.findall(r"(?m)^(\d): gen: [\d.]+, [\d.]+ avg, adv: [\d.]+, ", result.out) == [*"123"]
    seen = [read_weights(f"runs/{name}_final.weights")[0].seen for name in (generator, critic)]
    assert seen == [3 * batch, 6 * batch]
    assert read_image(f"runs/{generator}_final.jpg").std() > 10 and Path("chart.png").exists()


def test_training_goes_on_from_weights(shipped, run):
    run("lsd train2 colorizer.cfg critic.cfg -file images -b 1")
    files = "colorizer.cfg backup/colorizer_final.weights critic.cfg backup/critic_final.weights"
    assert re.findall(r"(?m)^(\d): ", run(f"lsd train2 {files} -file images -b 2").out) == ["2"]


def test_a_shipped_cfg_replaces_no_file(shipped, run):
    assert "exists already" in run("cfg gan").err and "did you mean lstm" in run("cfg ltsm").err


def test_making_images(shipped, run):
    assert run(f"lsd test colorizer.cfg - {IMAGE}").code == 0
    assert Image.open("out.jpg").size == (64, 64)
    assert "would be lost" in run("lsd test colorizer.cfg - out.jpg").err
    run("lsd gan gan.cfg -seed 1 -out one")
    run("lsd gan gan.cfg -count 4 -out four")
    assert [Image.open(f"{name}.jpg").size for name in ("one", "four")] == [(32, 32), (70, 70)]
    assert run("lsd inter gan.cfg").code == 0 and len(list(Path().glob("out0*.jpg"))) == 315


def test_a_round_trip_keeps_to_the_sphere_at_an_even_pace():
    stops = torch.eye(3).view(3, 3, 1, 1)
    path = torch.cat(list(interpolate_noise(stops, 5))).flatten(1)
    torch.testing.assert_close(path.norm(dim=1), torch.ones(15))
    torch.testing.assert_close(path[4::5], torch.eye(3).roll(-1, 0))
    assert (path - path.roll(1, 0)).norm(dim=1).std() < 1e-5


def test_super_runs_at_the_images_own_size(project, run):
    Path("s.cfg").write_text(cfg_text("[net] width=8 height=8 channels=3", "[upsample] stride=2"))
    assert run(f"super test s.cfg - {IMAGE}").code == 0
    want = read_image(IMAGE).repeat(2, 0).repeat(2, 1)
    assert np.abs(read_image("out.jpg").astype(int) - want).mean() < 3


def response(path, layer=2):
    net = Network.from_cfg("net.cfg").eval()
    net.load_weights("net.weights")
    return net.layer_outputs(torch.tensor(read_image(path)).permute(2, 0, 1)[None] / 255)[layer]


def test_nightmare_excites_its_layer(project, run, device):
    flags = f"-rounds 2 -octaves 1 -zoom .9 -rotate .1 -thresh 0.5 -prefix dreams -device {device}"
    Image.new("RGB", (64, 48), "grey").save("0.png")
    assert run(f"nightmare net.cfg net.weights 0.png 2 {flags}").code == 0
    first, second = (response(f"dreams/0_net_2_00000{n}.jpg") for n in range(2))
    assert response("0.png").square().mean() < min(first.square().mean(), second.square().mean())


def test_nightmare_refuses_a_folder(project, run):
    result = run("nightmare net.cfg net.weights images 2")
    assert result.code == 1 and "is a directory" in result.err


def test_nightmare_reconstructs(project, run):
    Image.open(IMAGE).resize((64, 32)).save("a.png")
    run("nightmare net.cfg net.weights a.png 0 -reconstruct -rounds 8 -iters 5 -lambda 0.001")
    early, late = (
        (response(f"a_net_0_00000{n}.jpg", 0) - response("a.png", 0)).norm() for n in (0, 7)
    )
    assert late < 0.7 * early


def test_yolov1(project, run):
    net = "[net] width=80 height=60 channels=3 batch=4 max_batches=300 learning_rate=0.005"
    body = "[local_avgpool] stride=10", "[connected] output=48 activation=linear"
    head = "[detection] classes=2 side=2 num=2 sqrt=1 coord_scale=5 noobject_scale=.5 jitter=0"
    Path("v1.cfg").write_text(cfg_text(net, *body, head))
    assert run("detector train obj.data v1.cfg -seed 0").code == 0
    result = run(f"yolo test v1.cfg backup/v1_final.weights {IMAGE} -names obj.names -ext_output")
    box = re.search(
        r"red: .*left_x: +(\d+) +top_y: +(\d+) +width: +(\d+) +height: +(\d+)", result.out
    )
    _, x, y, *_ = map(float, Path("images/0.txt").read_text().split())
    assert [*map(int, box.groups())] == pytest.approx([80 * x - 14, 60 * y - 12, 28, 24], abs=5)
