import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dusknet.kernels import backend

KERNELS = {
    *("_sum_moments", "_finish_moments", "_normalize"),
    *("_sum_gradients", "_finish_gradients", "_input_gradient"),
    *("_pool", "_unpool", "_sgd", "_adam", "_render", "_yolo_delta", "_scale_and_clip"),
    *("_assign", "_scale_targets", "_compute_loss"),
}
FIRST_LAYER = {"_pad_image", "_sum_image_moments", "_convolve_image", "_correlate_image"}


# The most shared memory that one block may use, by compute capability.
SHARED_BYTES = {75: 64 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def compile_kernels(capability, *arguments):
    """Return the name of each launch's kernel, and the shared memory that it needs."""
    script = Path(__file__).parents[1] / "support/compile_kernels.py"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    command = [
        sys.executable,
        script,
        *map(str, (capability, SHARED_BYTES[capability], *arguments)),
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [(name, int(size)) for name, size in map(str.split, done.stdout.splitlines())]


@pytest.mark.parametrize("capability", [75, 90])
def test_every_kernel_compiles_once_for_all_sizes(project, triton_device, capability):
    names, sizes = zip(*compile_kernels(capability, "fp16"), strict=True)
    assert set(names) == KERNELS | (FIRST_LAYER if capability >= 80 else set())
    assert max(sizes) <= SHARED_BYTES[capability]


def test_the_largest_convolution_tiles_fit_in_shared_memory(triton_device):
    names, sizes = zip(*compile_kernels(86, "fp16", "blocks"), strict=True)
    assert set(names) > FIRST_LAYER | {"_pointwise", "_pointwise_gradients", "_strided_gradient"}
    assert max(sizes) <= SHARED_BYTES[86]


@pytest.mark.parametrize(
    ("capability", "precision", "readers"),
    [(75, "fp32", [8]), (86, "fp32", [5, 6, 12]), (120, "fp32", [6]), (120, "fp16", [12])],
)
def test_batch_norm_fits_in_shared_memory(triton_device, capability, precision, readers):
    launches = compile_kernels(capability, precision, *readers)
    assert max(size for _, size in launches) <= SHARED_BYTES[capability]


@pytest.mark.parametrize(("kind", "reason"), [("cuda", "not installed"), ("mps", "run on mps")])
def test_without_triton_the_pytorch_fallback_warns_once(monkeypatch, caplog, kind, reason):
    monkeypatch.setitem(sys.modules, "dusknet.kernels.triton.probe", None)
    monkeypatch.setattr(backend, "_triton_works", backend._triton_works.__wrapped__)
    assert not any(backend.use_triton(torch.device(kind)) for _ in range(3))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and reason in record.message


def test_the_cpu_uses_pytorch_without_a_warning(caplog):
    assert not backend.use_triton(torch.device("cpu")) and not caplog.records


@pytest.mark.gpu
def test_triton_is_the_default_on_a_gpu():
    assert backend.use_triton(torch.device("cuda", 0))
