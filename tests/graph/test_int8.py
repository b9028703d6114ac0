"""int8 inference and its QDQ export, compared with the network's own forward in rounded floats."""

import re

import numpy as np
import onnxruntime
import pytest
import torch
from support.binary_networks import FLOAT, LAST, POOL, XNOR, make_binary_network

from dusknet.formats.model_file import ModelFile
from dusknet.graph.compile import Target
from dusknet.graph.onnx_export import export_onnx
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain
from dusknet.kernels.backend import import_backend
from dusknet.model.loading import load_contents
from dusknet.project.quantize import selection
from dusknet.project.quantize.convert import convert_to_int8

pytestmark = pytest.mark.skipif(not import_backend("cpu").has_int8, reason="needs AVX2")

CPU = Target(torch.device("cpu"), torch.float32)
ROUTE = "[route] layers={}".format
POINTWISE = FLOAT(32) + " size=1"
HEAD = "[convolutional] filters=14 activation=linear", "[yolo] num=2 classes=2"
IN_BYTES = {
    "plain": [FLOAT(32), FLOAT(32), FLOAT(32) + " stride=2", POINTWISE + " flipped=1", *HEAD],
    "csp": [
        *(FLOAT(32), FLOAT(64), ROUTE(-1) + " groups=2 group_id=1", FLOAT(32), ROUTE("-1,-2")),
        *(FLOAT(32), ROUTE("1,-1"), POOL, FLOAT(32)),
    ],
    "resnet": [FLOAT(32), *[FLOAT(32), FLOAT(32), "[shortcut] from=-3 activation=relu"] * 2, LAST],
    "inverted residual": [
        *(FLOAT(32), FLOAT(32), POINTWISE, FLOAT(32) + " groups=32", POINTWISE, "[dropout]"),
        *("[shortcut] from=1", POINTWISE),
    ],
    "pyramid": [
        *(FLOAT(32), POOL, FLOAT(32), "[maxpool] stride=1 size=5", ROUTE(2)),
        *("[maxpool] stride=1 size=9", ROUTE("2,3,5"), FLOAT(32), "[upsample]", ROUTE("0,-1")),
        FLOAT(32),
    ],
    "siblings": [
        *(FLOAT(32), FLOAT(32), POINTWISE, ROUTE(1), POINTWISE, ROUTE("2,4"), FLOAT(32), ROUTE(4)),
        *(FLOAT(32), ROUTE("6,8"), LAST),
    ],
    "a decoupled head": [
        *(FLOAT(32), FLOAT(32), FLOAT(32), FLOAT(32), LAST + " filters=4", ROUTE(1), FLOAT(32)),
        *(FLOAT(32), LAST + " filters=3", ROUTE("4,8"), "[yolo] num=1 classes=2"),
    ],
    "a grouped layer in floats": [FLOAT(32), FLOAT(32), FLOAT(32) + " groups=2", FLOAT(32)],
}
PARTLY_IN_FLOATS = {
    "odd channels": [FLOAT(32), FLOAT(31), FLOAT(30), ROUTE("1,2"), POOL, FLOAT(32)],
    "an unfused activation": [FLOAT(32), FLOAT(32) + " activation=elu", "[shortcut] from=0", LAST],
    "a gate": [FLOAT(32), FLOAT(32), "[avgpool]", POINTWISE, "[scale_channels] from=1", FLOAT(32)],
    "a scaled upsample": [FLOAT(32), FLOAT(32), "[upsample] scale=-2", FLOAT(32)],
    "shared weights": [FLOAT(32), FLOAT(32), FLOAT(32) + " share_index=1", FLOAT(32)],
    "after a binary layer": [FLOAT(32), XNOR(32), FLOAT(32), FLOAT(32)],
}


@pytest.fixture
def make_networks(tmp_path, monkeypatch):
    """Return a float network and its int8 version, in which no layer is spared for its error."""
    monkeypatch.setattr(selection, "_MAX_ERROR", np.inf)

    def make(sections):
        net = make_binary_network(tmp_path, *sections)
        contents = ModelFile(cfg=(tmp_path / "made.cfg").read_text(), weights=b"", names=[])
        contents = convert_to_int8(net, contents, torch.rand(10, 1, 3, 12, 20))
        return net, load_contents(contents, "int8.safetensors").eval().requires_grad_(False)

    return make


def check_outputs(got, net, int8_net, x):
    """A value halfway between two levels may round either way, so a small difference is allowed."""
    (want,), (exact,) = int8_net(x), net(x)
    assert 0 < (want - exact).norm() < 0.1 * exact.norm()
    assert (torch.as_tensor(got).cpu() - want).norm() < 0.25 * (want - exact).norm()


@pytest.mark.parametrize("name", IN_BYTES | PARTLY_IN_FLOATS)
def test_kernels(make_networks, name):
    net, int8_net = make_networks((IN_BYTES | PARTLY_IN_FLOATS)[name])
    engine = Engine(int8_net, CPU)
    for x in torch.rand(2, 2, 3, 12, 20):  # The second run finds the buffers used.
        check_outputs(*engine(x), net, int8_net, x)
    table = explain(engine, 1)
    assert "int8" in table
    if name in IN_BYTES:
        assert "PyTorch" not in table and "quantize" not in table


EMULATED = ["resnet", "pyramid", "siblings", "odd channels", "a decoupled head"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in EMULATED else pytest.mark.gpu)
        for name in IN_BYTES | PARTLY_IN_FLOATS
    ],
)
def test_the_cuda_backend_runs_the_plan(make_networks, name, cuda_path, monkeypatch):
    net, int8_net = make_networks((IN_BYTES | PARTLY_IN_FLOATS)[name])
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: cuda_path[0])
    engine, x = Engine(int8_net, Target(cuda_path[1], torch.float16)), torch.rand(1, 3, 12, 20)
    # fp16 tips many near ties the other way, so the result is only as close to the exact one.
    ((got,), (want,), (exact,)) = engine(x), int8_net(x), net(x)
    assert (got.cpu() - exact).norm() < 1.2 * (want - exact).norm()
    table = explain(engine, 1)
    assert "int8" in table
    if name in IN_BYTES and "grouped" not in name:
        assert "PyTorch" not in table and "quantize" not in table
    if name in ("siblings", "a decoupled head"):
        assert re.search(r"^2, [46] +int8", table, re.MULTILINE), "the branches are not merged"


def test_a_cfg_may_round_the_image_and_read_one_tensor_in_two_ways(tmp_path):
    sections = FLOAT(32), FLOAT(32), ROUTE(0), FLOAT(32), ROUTE("1,3")
    rounding = " int8_scale={} int8_zero_point={}".format
    options = rounding(0.005, 9), rounding(0.02, 50), "", rounding(0.03, 101), ""
    net = make_binary_network(tmp_path, *sections)
    int8_net = make_binary_network(tmp_path, *map(str.__add__, sections, options))
    int8_net.load_state_dict(net.state_dict())
    x = torch.rand(2, 3, 12, 20)
    check_outputs(*Engine(int8_net, CPU)(x), net, int8_net, x)


@pytest.mark.parametrize("kernels", ["plain", "float"])
def test_without_int8_kernels_the_layers_round_in_floats(
    make_networks, kernels, monkeypatch, caplog
):
    net, int8_net = make_networks(IN_BYTES["resnet"])
    if kernels == "plain":
        monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    else:
        monkeypatch.setattr(import_backend("cpu"), "has_int8", False)
    x = torch.rand(2, 3, 12, 20)
    check_outputs(*Engine(int8_net, CPU)(x), net, int8_net, x)
    assert "int8 layers compute in floats" in caplog.text


def test_a_qdq_file_runs_on_onnx_runtimes_int8_kernels(make_networks, tmp_path):
    sections = [FLOAT(32) + " activation=relu" if "conv" in x else x for x in IN_BYTES["pyramid"]]
    net, int8_net = make_networks([*sections, "[shortcut] from=0", LAST])
    export_onnx(int8_net, [], tmp_path / "a.onnx", True, 0)
    options, x = onnxruntime.SessionOptions(), torch.rand(2, 3, 12, 20)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "a.onnx", options)
    assert b"QLinearConv" in (tmp_path / "optimized.onnx").read_bytes()
    # The runtime's own kernels round in more places, so the file is checked as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx", options)
    check_outputs(*session.run(None, {"images": x.numpy()}), net, int8_net, x)
