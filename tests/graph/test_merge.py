"""Merged convolutions, compared with the network's own forward."""

import pytest
import torch
from support.binary_networks import FLOAT, POOL, XNOR, make_binary_network
from support.recordings import error

from dusknet.graph.compile import Target
from dusknet.graph.edit import find_calls
from dusknet.inference.engine import Engine
from dusknet.kernels.backend import import_backend
from dusknet.ops.fused import fused_convolve, resample

pytestmark = pytest.mark.skipif(not import_backend("cpu").fuses_floats, reason="needs AVX2")

ROUTE = "[route] layers={}".format
LINEAR = "[convolutional] activation=linear filters={}".format
YOLO = "[yolo] num=1 classes=3 scale_x_y=2"
SIBLINGS = FLOAT(16), FLOAT(16), ROUTE(0), FLOAT(24)
# Each case has its sections, and the filters of each convolution that runs.
CASES = {
    "adjacent in a concat": ([*SIBLINGS, FLOAT(16), ROUTE("4,3,1"), FLOAT(17)], [16, 40, 16, 17]),
    "apart in a concat": ([*SIBLINGS, FLOAT(16), ROUTE("3,4,1")], [16, 16, 24, 16]),
    "twice in a concat": ([*SIBLINGS, ROUTE("1,3,1")], [16, 16, 24]),
    "one in a concat": ([*SIBLINGS, FLOAT(16), ROUTE("4,1")], [16, 16, 24, 16]),
    "another stride": (
        [*SIBLINGS[:3], FLOAT(16) + " stride=2", "[upsample]", "[shortcut] from=1"],
        [16] * 3,
    ),
    "one writes bits": (
        [*SIBLINGS, XNOR(16), ROUTE(1), FLOAT(16), ROUTE("4,6")],
        [16, 16, 24, 16, 16],
    ),
    "a decoupled head": (
        [
            *SIBLINGS,
            FLOAT(24),
            "[shortcut] from=3",
            LINEAR(4),
            ROUTE(1),
            FLOAT(16),
            LINEAR(4),
            ROUTE("9,6"),
            YOLO,
        ],
        [16, 40, 24, 16, 8],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_merging_keeps_the_output(tmp_path, monkeypatch, name):
    monkeypatch.setattr(import_backend("cpu"), "merges_layers", True)
    monkeypatch.setattr(import_backend("cpu"), "should_chain", lambda *_: False)
    sections, filters = CASES[name]
    net, x = make_binary_network(tmp_path, *sections), torch.rand(2, 3, 12, 20)
    engine = Engine(net, Target.from_options("cpu"))
    assert error(engine(x)[0], net(x)[0]) < 5e-5
    with engine.plan(x.shape) as plan:
        graph = next(iter(plan.steps)).graph
    assert [node.meta["shape"][0] for node in find_calls(graph, fused_convolve)] == filters
    assert all(node.users for node in plan.steps), (
        "an unread node keeps its buffer from being reused"
    )


@pytest.mark.parametrize(
    ("sections", "pools_left"),
    [([FLOAT(16), POOL], 0), ([FLOAT(16), POOL, "[upsample]", ROUTE("0,2")], 2)],
)
def test_the_first_layer_takes_a_pool_that_alone_reads_it(
    tmp_path, cuda_path, monkeypatch, sections, pools_left
):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    net, x = make_binary_network(tmp_path, *sections), torch.rand(1, 3, 12, 20)
    engine = Engine(net, Target.from_options(device, "fp16"))
    assert error(engine(x)[0], net(x)[0]) < 1e-2
    with engine.plan(x.shape) as plan:
        assert sum(node.target is resample for node in plan.steps) == pools_left
