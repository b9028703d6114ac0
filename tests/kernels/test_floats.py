"""The CPU's float kernels against the PyTorch references."""

import ctypes

import numpy as np
import pytest
import torch
from support.float_layers import CASES, check_convolution
from support.recordings import error

from dusknet.kernels.buffers import allocate, allocate_buffer
from dusknet.kernels.cpu.convolution import convolve
from dusknet.kernels.cpu.jobs import get_address
from dusknet.kernels.cpu.resample import resample
from dusknet.kernels.cpu.threads import SCRATCH_BYTES, Calls
from dusknet.kernels.specs import ConvSpec
from dusknet.ops import fused
from dusknet.ops.activations import activate


@pytest.mark.parametrize("variant", ["plain", "residual", "slices"])
@pytest.mark.parametrize("case", CASES)
def test_convolution(case, variant):
    check_convolution(case, variant)


@pytest.mark.parametrize("variant", ["mish", "head"])
@pytest.mark.parametrize("case", ["winograd, ragged", "four pixels per vector", "depthwise"])
def test_smooth_activations(case, variant):
    check_convolution(case, variant)


@pytest.mark.parametrize("case", ["direct, ragged", "groups across vectors", "depthwise"])
def test_packed_bits_beside_the_floats(case):
    check_convolution(case, "bits")


@pytest.mark.parametrize(
    "case", ["winograd, large weights", "direct, ragged", "chain, two windows"]
)
@pytest.mark.parametrize("chunks", [1, 7, 150])
def test_any_number_of_chunks(case, chunks, monkeypatch):
    """A machine with many cores cuts a job into more chunks than it has tiles or rows."""
    scratch = allocate(SCRATCH_BYTES, torch.uint8, torch.device("cpu"))

    def run_in_chunks(calls):
        ((kernel, job, _),) = calls._calls
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * 4)(get_address(kernel))
        for chunk in reversed(range(chunks)):
            scratch.fill_(255)  # These are NaNs, which show any use of another chunk's leftovers.
            run(job.ctypes.data, chunk, chunks, scratch.data_ptr())

    monkeypatch.setattr(Calls, "__call__", run_in_chunks)
    check_convolution(case, "residual")


@pytest.mark.parametrize("activation", ["logistic", "swish", "mish"])
def test_activations_are_accurate_over_the_whole_range(activation):
    x, y = (allocate_buffer((1, 1, 1, 4001), torch.float32, torch.device("cpu")) for _ in range(2))
    x.copy_(torch.linspace(-2, 2, 4001) ** 7)
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    conv = ConvSpec(one.reshape(1, 1, 1, 1), one, zero, (1, 1), 0, activation=activation)
    convolve(conv, x, None, y, None).run()
    torch.testing.assert_close(y, activate(x, activation), rtol=1e-5, atol=1e-20)


@pytest.mark.parametrize(
    "geometry", [(2, (2, 2), 1, 1), (2, (1, 1), 1, 1), (5, (1, 2), 4, 1), (1, (1, 1), 0, 3)]
)
@pytest.mark.parametrize("channels", [3, 85])
def test_resampling(channels, geometry):
    x = allocate_buffer((2, channels, 7, 9), torch.float32, torch.device("cpu"), 1).normal_(-3)
    want = fused.resample(x, *geometry)
    got = allocate_buffer(want.shape, torch.float32, x.device)
    resample(x, got, *geometry).run()
    assert error(got, want) == 0
