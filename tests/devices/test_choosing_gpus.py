"""Choosing a device on fake machines that have an old GPU or several GPUs."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.fake_gpus import fake_gpus

from dusknet import DusknetError, devices
from dusknet.devices import choose_device

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.mark.parametrize(
    ("capability", "targets"),
    [
        ((6, 1), CUDA_13),
        ((7, 0), CUDA_13),
        ((12, 0), "sm_80 sm_90"),
        ((12, 0), "sm_90a compute_90a"),
        ((12, 0), "sm_100f compute_100f"),
    ],
)
def test_a_gpu_without_kernels_is_passed_over(monkeypatch, caplog, capability, targets):
    fake_gpus(monkeypatch, [capability], targets)
    assert choose_device(None) == choose_device(None) == torch.device("cpu")
    (record,) = caplog.records
    reason = "no kernels for the Card 0 .sm_{}{}".format(*capability)
    assert record.message.startswith("using cpu") and "Card 0" in record.message
    for name in "cuda", "cuda:0", 0:
        with pytest.raises(DusknetError, match=reason):
            choose_device(name)


@pytest.mark.parametrize(
    ("capability", "targets"),
    [
        ((7, 5), CUDA_13),
        ((8, 9), CUDA_13),
        ((13, 0), CUDA_13),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100f"),
        ((9, 4), "gfx90a gfx942"),
        ((9, 0), ""),
    ],
)
def test_a_gpu_with_compatible_kernels_is_chosen(monkeypatch, caplog, capability, targets):
    fake_gpus(monkeypatch, [capability], targets)
    assert choose_device(None) == choose_device("cuda") == FIRST and not caplog.records


def test_a_newer_second_gpu_stands_in_for_an_old_first(monkeypatch, caplog):
    fake_gpus(monkeypatch, [(6, 1), (8, 6)], CUDA_13)
    assert choose_device(None) == SECOND and "using cuda:1" in caplog.text


def test_the_programs_current_gpu_is_the_default(monkeypatch):
    fake_gpus(monkeypatch).current = 1
    assert choose_device(None) == SECOND


def test_timing_waits_for_the_gpu_that_works(monkeypatch):
    gpus, awaited = fake_gpus(monkeypatch), set()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: awaited.add(gpus.current))
    devices.time_on_host(lambda: None, SECOND, 1)
    assert awaited == {1} and gpus.current == 0


def test_timing_captures_and_records_on_the_gpu_that_works(monkeypatch):
    gpus, used = fake_gpus(monkeypatch), set()

    def note_device(*_):
        used.add(gpus.current)
        return Mock(), None

    event = SimpleNamespace(record=note_device, synchronize=Mock(), elapsed_time=lambda _: 1.0)
    monkeypatch.setattr(devices, "capture_graph", note_device)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    devices.time_on_device(note_device, SECOND, 1)
    assert used == {1} and gpus.current == 0


def test_nightmare_computes_on_its_gpu_in_exact_fp32(project, run, monkeypatch):
    gpus, states = fake_gpus(monkeypatch), []

    def dream(net, image, _):
        states.append((gpus.current, torch.backends.cudnn.conv.fp32_precision))
        yield image

    monkeypatch.setattr("dusknet.model.network.Network.to", lambda net, _: net)
    monkeypatch.setattr("dusknet.cli.generate.to_input", lambda *_: torch.zeros(1, 3, 8, 8))
    monkeypatch.setattr("dusknet.cli.generate.amplify_features", dream)
    assert run("nightmare net.cfg net.weights images/0.png 2 -i 1").code == 0
    assert states == [(1, "ieee")]
