"""Float networks on our kernels, against the network's own forward."""

import pytest
import torch
from support.binary_networks import FLOAT, POOL, binary_network
from support.recordings import error

from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain
from dusknet.kernels.backend import import_backend
from dusknet.ops.fused import resample

pytestmark = pytest.mark.skipif(not import_backend("cpu").floats, reason="needs AVX2")

TOLERANCES = {"fp32": 5e-5, "fp16": 1e-2, "bf16": 8e-2}
SPREAD = "[maxpool] stride=1 size={}".format
JOIN = "[route] layers={}".format
HALF = "[route] layers=-1 groups=2 group_id=1"
HEAD = "[convolutional] filters=14 activation={} | [yolo] num=2 classes=2 scale_x_y=1.2".format
ALL_OURS = {
    "csp": [FLOAT(64), HALF, FLOAT(32), FLOAT(32), JOIN("-1,-2"), FLOAT(64), JOIN("0,-1"), POOL],
    "residual": [FLOAT(32), *[FLOAT(16), FLOAT(32), "[shortcut] from=-3"] * 3, FLOAT(17)],
    "residual in a join": [
        FLOAT(16),
        FLOAT(16),
        FLOAT(16),
        "[shortcut] from=1",
        JOIN("-1,0"),
        FLOAT(16),
    ],
    "dense": [FLOAT(5), FLOAT(16), JOIN("0,1"), FLOAT(16) + " size=5", JOIN("2,3"), FLOAT(16)],
    "joined twice": [FLOAT(20), FLOAT(16), JOIN("0,1,0"), FLOAT(16), JOIN("1,3"), HALF, FLOAT(16)],
    "a group joined": [FLOAT(20), HALF, JOIN("0,1"), FLOAT(16)],
    "pyramid": [
        FLOAT(16),
        POOL,
        FLOAT(16),
        "[upsample]",
        JOIN("0,-1"),
        FLOAT(16) + " activation=mish",
    ],
    "pools": [FLOAT(16), SPREAD(5), JOIN(0), SPREAD(9), JOIN(0), SPREAD(13), JOIN("5,3,1,0")],
    "mobile": [
        FLOAT(8),
        FLOAT(8) + " groups=8",
        FLOAT(4) + " size=1",
        FLOAT(4) + " groups=4 stride=2",
    ],
    "head": [FLOAT(16), *HEAD("linear").split("|")],
    "new head": [FLOAT(16), *(HEAD("logistic") + " new_coords=1").split("|")],
}
MIXED = {
    "odd activation": [FLOAT(16) + " activation=gelu", FLOAT(16), JOIN("0,1"), FLOAT(16)],
    "a shortcut of PyTorch's": [FLOAT(16) + " activation=elu", FLOAT(16), "[shortcut] from=0"],
    "groups": [FLOAT(16), FLOAT(16) + " groups=2", POOL, FLOAT(16)],
    "a multiplier": [FLOAT(16), FLOAT(32) + " groups=16", FLOAT(1) + " size=1"],
    "depthwise first": [FLOAT(3) + " groups=3", FLOAT(16)],
    "the image joined": ["[empty]", FLOAT(16), JOIN("0,1"), FLOAT(16)],
    "a head's input read again": [
        FLOAT(16),
        *HEAD("linear").split("|"),
        JOIN(1),
        *HEAD("leaky").split("|"),
    ],
}


def compare(net, device="cpu", precision="fp32"):
    engine, tolerance = Engine(net, Target.chosen(device, precision)), TOLERANCES[precision]
    for shape in [(2, 3, 12, 20)] * 3 + [(3, 3, 8, 12)]:  # lowered, merged, run again, resized
        x = torch.rand(shape) - 0.3
        assert all(error(*pair) < tolerance for pair in zip(engine(x), net(x), strict=True))
    return explain(engine, 1)


@pytest.mark.parametrize("name", ALL_OURS)
def test_no_step_is_left_to_pytorch(tmp_path, name):
    assert "PyTorch" not in compare(binary_network(tmp_path, *ALL_OURS[name]))


@pytest.mark.parametrize("name", MIXED)
def test_between_pytorchs_steps(tmp_path, name):
    table = compare(binary_network(tmp_path, *MIXED[name]))
    assert "PyTorch" in table and "Numba" in table


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ALL_OURS | MIXED)
def test_on_a_gpu(tmp_path, name, precision):
    net = binary_network(tmp_path, *(ALL_OURS | MIXED)[name])
    assert "CUDA" in compare(net, "cuda", precision)


@pytest.mark.parametrize(
    ("name", "by_pytorch"),
    [("csp", 0), ("residual in a join", 0), ("pools", 0), ("head", 0), ("joined twice", 1)],
)
def test_the_gpus_plan_without_a_gpu(tmp_path, cuda_path, monkeypatch, name, by_pytorch):
    kernels, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: kernels)
    net, x = binary_network(tmp_path, *ALL_OURS[name]), torch.rand(1, 3, 12, 20)
    engine = Engine(net, Target.chosen(device, "fp16"))
    assert error(engine(x)[0], net(x)[0]) < TOLERANCES["fp16"]
    with engine.plan(x.shape) as plan:
        assert sum(step.node.target is torch.cat for step in plan.steps.values()) == by_pytorch


def test_each_pool_of_a_pyramid_starts_from_the_last(tmp_path):
    engine = Engine(binary_network(tmp_path, *ALL_OURS["pools"]), Target.chosen("cpu"))
    engine(torch.rand(1, 3, 12, 20))
    with engine.plan((1, 3, 12, 20)) as plan:
        assert [node.args[1] for node in plan.steps if node.target is resample] == [5, 5, 5]


def test_routes_copy_nothing_and_the_whole_is_one_call(tmp_path):
    net = binary_network(tmp_path, *ALL_OURS["csp"])
    assert [line.split()[-1] for line in compare(net).splitlines() if "route" in line] == [
        "place"
    ] * 3
    engine = Engine(net, Target.chosen("cpu"))
    for _ in range(2):
        engine(torch.rand(1, 3, 12, 20))
    with engine.plan((1, 3, 12, 20)) as plan:
        assert len(plan._merged) == 1


def test_explain_gives_the_reason_for_a_fallback(tmp_path):
    assert "no groups of several channels" in compare(binary_network(tmp_path, *MIXED["groups"]))
