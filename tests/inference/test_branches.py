"""Parallel branches. Stand-ins for CUDA's streams run CPU kernels in the worst order allowed."""

from contextlib import contextmanager

import pytest
import torch
from support.binary_networks import FLOAT, POOL, make_binary_network
from support.recordings import error

from dusknet.graph.compile import Target
from dusknet.inference.branches import BranchStreams
from dusknet.inference.engine import Engine
from dusknet.kernels.backend import import_backend

pytestmark = pytest.mark.skipif(not import_backend("cpu").fuses_floats, reason="needs AVX2")

ROUTE = "[route] layers={}".format
SECTIONS = [
    *(FLOAT(16), FLOAT(16), FLOAT(16), FLOAT(16), "[shortcut] from=1"),
    *(ROUTE(1), POOL, FLOAT(16), FLOAT(16), "[upsample]"),
    *(ROUTE(1), FLOAT(16) + " size=1", FLOAT(16), ROUTE("4,9,12")),
    *(FLOAT(16) + " activation=elu", FLOAT(16), ROUTE(14), FLOAT(16) + " size=1", ROUTE("15,17")),
]


class Stream:
    """Work starts only when something waits for it, and the latest work starts first."""

    def __init__(self, priority=0):
        self.waits_for = set()

    def record_event(self):
        return frozenset(self.waits_for)

    def wait_event(self, event):
        self.waits_for |= event

    def wait_stream(self, other):
        self.waits_for |= other.waits_for


def run_out_of_order(plan, monkeypatch):
    """Return the plan's outputs, and the most kernels that could have run at once."""
    current, pending, widths = [Stream()], {}, []

    @contextmanager
    def use_stream(stream):
        current.append(stream)
        yield
        current.pop()

    def enqueue(step):
        pending[step.node] = step.launch, current[-1].record_event()
        current[-1].waits_for.add(step.node)
        return step.result

    def synchronize():
        while wanted := [node for node in pending if node in current[0].waits_for]:
            ready = [node for node in wanted if pending[node][1].isdisjoint(pending)]
            widths.append(len(ready))
            pending.pop(ready[-1])[0].run()

    def visit(step, values):
        def run(values):
            if step.result is None:
                synchronize()
            return enqueue(step) if step.launch else step.run(values)

        return streams.run_step(step._replace(run=run), values)

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    streams = BranchStreams()
    outputs = plan.walk(visit)
    streams.join()
    synchronize()
    return outputs, max(widths)


@pytest.mark.parametrize("separate_buffers", [False, True])
def test_any_order_that_the_streams_allow_is_right(tmp_path, monkeypatch, separate_buffers):
    monkeypatch.setattr("dusknet.inference.plan.should_overlap", lambda *_: separate_buffers)
    net, x = make_binary_network(tmp_path, *SECTIONS), torch.rand(1, 3, 12, 20)
    with Engine(net, Target.from_options("cpu")).plan(x.shape) as plan:
        plan(torch.rand_like(x))
        plan.input.copy_(x)
        (got,), width = run_out_of_order(plan, monkeypatch)
    assert error(got, net(x)[0]) < 5e-5
    assert width >= (3 if separate_buffers else 2)


@pytest.mark.gpu
def test_the_cuda_graph_repeats_the_serial_run(tmp_path):
    engine = Engine(make_binary_network(tmp_path, *SECTIONS), Target.from_options("cuda"))
    x = torch.rand(1, 3, 96, 160)
    (serial,) = engine(x)
    for _ in range(20):
        engine(torch.rand_like(x))
        assert torch.equal(engine(x)[0], serial)
