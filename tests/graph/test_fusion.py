"""Fused float inference, compared with the network's own forward."""

import gc
import weakref

import pytest
import torch
from support.binary_networks import FLOAT, POOL, make_binary_network
from support.recordings import error

from dusknet.graph.compile import Target, compile_network
from dusknet.graph.passes import fuse_conv
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain
from dusknet.kernels.backend import import_backend
from dusknet.kernels.cpu.chain_cost import ChainShape
from dusknet.ops.fused import resample

pytestmark = pytest.mark.skipif(not import_backend("cpu").fuses_floats, reason="needs AVX2")

TOLERANCES = {"fp32": 5e-5, "fp16": 1e-2, "bf16": 8e-2}
SPP_POOL = "[maxpool] stride=1 size={}".format
ROUTE = "[route] layers={}".format
SECOND_HALF = "[route] layers=-1 groups=2 group_id=1"
HEAD = "[convolutional] filters=14 activation={} | [yolo] num=2 classes=2 scale_x_y=1.2".format
INVERTED_RESIDUAL = [
    FLOAT(24) + " size=1",
    FLOAT(24) + " groups=24",
    FLOAT(8) + " size=1",
    "[shortcut] from=-4",
]
FULLY_FUSED = {
    "csp": [
        FLOAT(64),
        SECOND_HALF,
        FLOAT(32),
        FLOAT(32),
        ROUTE("-1,-2"),
        FLOAT(64),
        ROUTE("0,-1"),
        POOL,
    ],
    "residual": [FLOAT(32), *[FLOAT(16), FLOAT(32), "[shortcut] from=-3"] * 3, FLOAT(17)],
    "residual in a concat": [
        FLOAT(16),
        FLOAT(16),
        FLOAT(16),
        "[shortcut] from=1",
        ROUTE("-1,0"),
        FLOAT(16),
    ],
    "dense": [FLOAT(5), FLOAT(16), ROUTE("0,1"), FLOAT(16) + " size=5", ROUTE("2,3"), FLOAT(16)],
    "concatenated twice": [
        FLOAT(20),
        FLOAT(16),
        ROUTE("0,1,0"),
        FLOAT(16),
        ROUTE("1,3"),
        SECOND_HALF,
        FLOAT(16),
    ],
    "a group in a concat": [FLOAT(20), SECOND_HALF, ROUTE("0,1"), FLOAT(16)],
    "pyramid": [
        FLOAT(16),
        POOL,
        FLOAT(16),
        "[upsample]",
        ROUTE("0,-1"),
        FLOAT(16) + " activation=mish",
    ],
    "pools": [
        FLOAT(16),
        SPP_POOL(5),
        ROUTE(0),
        SPP_POOL(9),
        ROUTE(0),
        SPP_POOL(13),
        ROUTE("5,3,1,0"),
    ],
    "mobile": [
        FLOAT(8),
        FLOAT(8) + " groups=8",
        FLOAT(4) + " size=1",
        FLOAT(4) + " groups=4 stride=2",
    ],
    "head": [FLOAT(16), *HEAD("linear").split("|")],
    "new head": [FLOAT(16), *(HEAD("logistic") + " new_coords=1").split("|")],
    "groups": [FLOAT(16), FLOAT(16) + " groups=2", POOL, FLOAT(16) + " dilation=2"],
    "a multiplier": [FLOAT(16), FLOAT(32) + " groups=16", FLOAT(1) + " size=1"],
    "resnet": [FLOAT(16), *[FLOAT(16), FLOAT(16), "[shortcut] from=-3 activation=relu"] * 2],
    "inverted residuals": [FLOAT(8), *INVERTED_RESIDUAL * 2],
    "a head of two branches": [
        FLOAT(16),
        "[convolutional] filters=4 activation=linear",
        ROUTE(0),
        "[convolutional] filters=3 activation=linear",
        ROUTE("1,3"),
        "[yolo] num=1 classes=2 scale_x_y=8",
    ],
}
MIXED = {
    "odd activation": [FLOAT(16) + " activation=gelu", FLOAT(16), ROUTE("0,1"), FLOAT(16)],
    "a shortcut of PyTorch's": [FLOAT(16) + " activation=elu", FLOAT(16), "[shortcut] from=0"],
    "few filters": [FLOAT(16), FLOAT(4), POOL, FLOAT(16)],
    "depthwise first": [FLOAT(3) + " groups=3", FLOAT(16)],
    "the image in a concat": ["[empty]", FLOAT(16), ROUTE("0,1"), FLOAT(16)],
    "a head's input read again": [
        FLOAT(16),
        *HEAD("linear").split("|"),
        ROUTE(1),
        *HEAD("leaky").split("|"),
    ],
}


def compare(net, device="cpu", precision="fp32"):
    engine, tolerance = Engine(net, Target.from_options(device, precision)), TOLERANCES[precision]
    # The first three runs lower, merge and rerun one plan. The fourth has a new size.
    for shape in [(2, 3, 12, 20)] * 3 + [(3, 3, 8, 12)]:
        x = torch.rand(shape) - 0.3
        assert all(error(*pair) < tolerance for pair in zip(engine(x), net(x), strict=True))
    return explain(engine, 1)


@pytest.mark.parametrize("name", FULLY_FUSED)
def test_no_step_is_left_to_pytorch(tmp_path, name):
    assert "PyTorch" not in compare(make_binary_network(tmp_path, *FULLY_FUSED[name]))


@pytest.mark.parametrize("name", MIXED)
def test_kernels_mix_with_pytorch_steps(tmp_path, name):
    table = compare(make_binary_network(tmp_path, *MIXED[name]))
    assert "PyTorch" in table and "Numba" in table


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", FULLY_FUSED | MIXED)
def test_on_a_gpu(tmp_path, name, precision):
    net = make_binary_network(tmp_path, *(FULLY_FUSED | MIXED)[name])
    assert "CUDA" in compare(net, "cuda", precision)


@pytest.mark.parametrize(
    ("name", "by_pytorch"),
    [("csp", 0), ("residual in a concat", 0), ("pools", 0), ("head", 0), ("concatenated twice", 1)],
)
def test_the_cuda_backend_runs_the_plan(tmp_path, cuda_path, monkeypatch, name, by_pytorch):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    net, x = make_binary_network(tmp_path, *FULLY_FUSED[name]), torch.rand(1, 3, 12, 20)
    engine = Engine(net, Target.from_options(device, "fp16"))
    assert error(engine(x)[0], net(x)[0]) < TOLERANCES["fp16"]
    with engine.plan(x.shape) as plan:
        assert sum(step.node.target is torch.cat for step in plan.steps.values()) == by_pytorch


def test_each_spp_pool_reads_the_previous_one(tmp_path):
    engine = Engine(
        make_binary_network(tmp_path, *FULLY_FUSED["pools"]), Target.from_options("cpu")
    )
    engine(torch.rand(1, 3, 12, 20))
    with engine.plan((1, 3, 12, 20)) as plan:
        assert [node.args[1] for node in plan.steps if node.target is resample] == [5, 5, 5]


def test_routes_copy_nothing_and_the_plan_is_one_call(tmp_path):
    net = make_binary_network(tmp_path, *FULLY_FUSED["csp"])
    routes = [line for line in compare(net).splitlines() if "route" in line]
    assert len(routes) == 3 and all(line.endswith("none: in place") for line in routes)
    engine = Engine(net, Target.from_options("cpu"))
    for _ in range(2):
        engine(torch.rand(1, 3, 12, 20))
    with engine.plan((1, 3, 12, 20)) as plan:
        assert len(plan._merged) == 1


def test_explain_gives_the_reason_for_a_fallback(tmp_path):
    assert "too few filters" in compare(make_binary_network(tmp_path, *MIXED["few filters"]))


def test_an_inverted_residual_is_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr(ChainShape, "count_chunks", lambda _: 1000)  # As if the image were large.
    table = compare(make_binary_network(tmp_path, *FULLY_FUSED["inverted residuals"]))
    *_, last = table.splitlines()
    assert last.startswith("5, 6, 7, 8  convolve 1x1/1, 3x3/1 depthwise, 1x1/1 + add")
    assert last.endswith("in bands")


def test_a_fused_layer_keeps_no_tensor_of_its_folded_weights(tmp_path, monkeypatch):
    """On a GPU such a tensor would take twice the memory of the weights that the kernel reads."""
    folded, make_conv_spec = [], fuse_conv.make_conv_spec

    def watch(weight, *rest):
        folded.append(weakref.ref(weight))
        return make_conv_spec(weight.clone(), *rest)

    monkeypatch.setattr(fuse_conv, "make_conv_spec", watch)
    net = make_binary_network(tmp_path, FLOAT(16), FLOAT(16)).requires_grad_(False)
    program = compile_network(net, Target.from_options("cpu"), [1], (12, 20))
    gc.collect()
    assert program.graph.nodes and [each() for each in folded] == [None, None]
