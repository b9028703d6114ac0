"""Triton launches on the current device, so each launch must first select its tensors' device."""

import pytest
import torch
from support.fake_gpus import fake_gpus

SECOND = torch.device("cuda", 1)


class OnSecondGpu(torch.Tensor):
    """A CPU tensor that reports GPU 1 as its device, as do the tensors computed from it."""

    device = SECOND


@pytest.fixture
def launches(triton_device, monkeypatch):
    """Record the current device at each launch, by kernel name, without running the kernel."""
    from triton.runtime.jit import KernelInterface

    gpus, seen = fake_gpus(monkeypatch), {}

    def bind_grid(kernel, _):
        return lambda *_, **__: seen.setdefault(kernel.fn.__name__, set()).add(gpus.current)

    monkeypatch.setattr(KernelInterface, "__getitem__", bind_grid)
    return seen


def test_the_probe_runs_on_the_device_in_question(launches, monkeypatch):
    from dusknet.kernels.triton.probe import probe

    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1).as_subclass(OnSecondGpu))
    probe(SECOND)
    assert launches == {"_write_one": {1}}


def test_every_kernel_runs_where_its_tensors_are(launches, monkeypatch):
    from dusknet.kernels.triton import batch_norm, optim, render, resample, yolo_delta

    def ones(*shape):
        return torch.ones(shape).as_subclass(OnSecondGpu)

    for module in render, resample:
        monkeypatch.setattr(module, "empty_channels_last", lambda shape, *_: ones(*shape))
    x, row, matrix = ones(2, 6, 4, 4), ones(6), ones(1, 6)
    batch_norm.finish_statistics(batch_norm.sum_moments(x), row, row, (row, row), 0.1, 1e-5)
    batch_norm.normalize(x, ones(4, 6), "leaky", None, [(0, x)])
    batch_norm.sum_gradients(x, [(0, x)], ones(4, 6), "leaky").materialize()
    windows = (resample.Window(2, 2, 0),) * 2
    resample.max_pool_backward(*resample.max_pool_forward(x, windows), x.shape, windows)
    yolo_delta.yolo_delta(x, ones(2, 1, 5), ones(2, 1, 1), ones(1, 2), ones(1))
    render.render(row, matrix, matrix, row, 0.0, (1, 3, 4, 4), x.dtype)
    optim.scale_and_clip(row, row, False, ())
    optim.sgd((matrix,), matrix, 0.9)
    optim.adam((matrix,), ones(2, 1, 6), row, (0.9, 0.99), 1e-8, False)
    assert len(launches) == 13 and all(devices == {1} for devices in launches.values()), launches
