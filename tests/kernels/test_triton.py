import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dusknet.kernels import support

KERNELS = {
    *("_sum_moments", "_finish_moments", "_normalize"),
    *("_sum_gradients", "_finish_gradients", "_input_gradient"),
    *("_pool", "_unpool", "_sgd", "_adam", "_render", "_yolo_delta", "_judge"),
}


def test_every_kernel_compiles_for_hopper_once_for_all_sizes(project, triton_device):
    script = Path(__file__).parents[1] / "support/compile_kernels.py"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, "90"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == KERNELS


@pytest.mark.parametrize(("kind", "reason"), [("cuda", "not installed"), ("mps", "run on mps")])
def test_without_triton_the_plain_path_says_so_once(monkeypatch, caplog, kind, reason):
    monkeypatch.setitem(sys.modules, "dusknet.kernels.triton.probe", None)
    monkeypatch.setattr(support, "_triton_works", support._triton_works.__wrapped__)
    assert not any(support.use_triton(torch.device(kind)) for _ in range(3))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and reason in record.message


def test_the_cpu_needs_no_excuse(caplog):
    assert not support.use_triton(torch.device("cpu")) and not caplog.records


@pytest.mark.gpu
def test_triton_is_the_default_on_a_gpu():
    assert support.use_triton(torch.device("cuda", 0))
