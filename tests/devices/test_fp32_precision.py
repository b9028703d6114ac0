"""fp32 is exact whatever the host program has told PyTorch, and the host's settings survive."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from support.fake_gpus import fake_gpus

from dusknet.devices import compute_on

# Not all of PyTorch's initial settings can be written back, so each case gets a forked process.
HOST_PROGRAM = """
import contextlib, os, sys, torch
from torch import backends
from dusknet.devices import compute_on

torch.cuda.device = contextlib.nullcontext
OPERATIONS = {
    "cuda": (backends.cudnn.conv, backends.cuda.matmul),
    "cpu": (backends.mkldnn.conv, backends.mkldnn.matmul),
}

def read_settings():
    # Changing the generic setting shows which of the others follow it.
    original, values = backends.fp32_precision, []
    for generic in "none", "ieee", "tf32", original:
        backends.fp32_precision = generic
        owners = backends.cudnn, backends.mkldnn, *OPERATIONS["cuda"], *OPERATIONS["cpu"]
        values.append([each.fp32_precision for each in (*owners, backends.cudnn.rnn)])
        with contextlib.suppress(RuntimeError):
            values.append(backends.cudnn.allow_tf32)
        with contextlib.suppress(RuntimeError):
            values.append(torch.get_float32_matmul_precision())
    return values

for setting in sys.argv[1:]:
    if os.fork():
        assert os.wait()[1] == 0, setting
        continue
    exec(setting)
    before = read_settings()
    for device_type, operations in OPERATIONS.items():
        with compute_on(torch.device(device_type)):
            assert {each.fp32_precision for each in operations} <= {"ieee", "none"}
        assert read_settings() == before
    os._exit(0)
"""
SETTINGS = [
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "pass",
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_hosts_settings_are_overridden_and_restored():
    command = [sys.executable, "-c", HOST_PROGRAM, *SETTINGS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_first_of_two_overlapping_calls_to_end_leaves_tf32_off(monkeypatch):
    fake_gpus(monkeypatch)
    convolution, gpu = torch.backends.cudnn.conv, torch.device("cuda", 0)
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(compute_on(gpu))
        second.enter_context(compute_on(gpu))
        first.close()
        assert convolution.fp32_precision != "tf32"
    assert convolution.fp32_precision == "tf32"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(F.conv2d, [(8, 64, 32, 32), (64, 64, 3, 3)]), (F.linear, [(512, 512), (512, 512)])],
)
def test_results_are_exact_on_a_gpu(operation, shapes):
    x, weight = (torch.randn(shape, device="cuda") for shape in shapes)
    with torch.backends.flags(fp32_precision="tf32"), compute_on(x.device):
        got = operation(x, weight)
    want = operation(x.double(), weight.double())
    assert (got - want).norm() < 2e-5 * want.norm()
