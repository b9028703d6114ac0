"""An engine's results across calls, threads and the caller's torch modes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.binary_networks import FLOAT, XNOR, make_binary_network

from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine


@pytest.fixture
def engine(tmp_path, device):
    return Engine(
        make_binary_network(tmp_path, FLOAT(8), XNOR(32), XNOR(8)), Target.from_options(device)
    )


def test_an_output_outlives_the_next_call(engine):
    images = torch.rand(4, 1, 3, 12, 20)
    kept = [engine(x)[0] for x in images]
    assert all(torch.equal(y, engine(x)[0]) for x, y in zip(images, kept, strict=True))
    assert not torch.equal(*kept[-2:])


def test_several_threads_may_call_one_engine(engine):
    images = torch.rand(40, 1, 3, 12, 20)
    with ThreadPoolExecutor(4) as threads:
        together = [y for (y,) in threads.map(engine, images)]
    assert all(torch.equal(y, engine(x)[0]) for x, y in zip(images, together, strict=True))


def test_engines_may_be_set_up_in_several_threads_at_once(engine):
    images = [torch.rand(count, 3, 12, 20) for count in (1, 2, 3, 4)]

    def run_three_times(x):
        own = Engine(engine.net, engine.target)
        return [own(x)[0] for _ in range(3)][-1]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(run_three_times, images))
    assert all(torch.equal(y, engine(x)[0]) for x, y in zip(images, together, strict=True))


def test_the_callers_modes_do_not_leak_into_a_plan(engine):
    x = torch.rand(1, 3, 12, 20, requires_grad=True)
    with torch.inference_mode(), torch.autocast(engine.device.type):
        (first,) = engine(x)
    (second,) = engine(x)
    assert torch.equal(first, second) and not second.requires_grad


def test_no_images_give_no_outputs(engine):
    assert engine(torch.rand(0, 3, 12, 20))[0].shape == (0, 8, 12, 20)
