"""The CPU's float kernels against the PyTorch references."""

import ctypes

import numpy as np
import pytest
import torch
from support.float_layers import CASES, Shape, check_convolution
from support.recordings import error

from dusknet.kernels.buffers import allocate, allocate_buffer
from dusknet.kernels.cpu.convolution import convolve
from dusknet.kernels.cpu.jobs import get_address
from dusknet.kernels.cpu.resample import resample
from dusknet.kernels.cpu.threads import KERNEL_SCRATCH_BYTES, SCRATCH_BYTES, Calls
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


def run_in_chunks(monkeypatch, chunks, scratch_bytes=SCRATCH_BYTES):
    """Make every job run as this many chunks, and fail if one writes past `scratch_bytes`."""
    scratch = allocate(2 * SCRATCH_BYTES, torch.uint8, torch.device("cpu")).fill_(255)

    def run_all(calls):
        for kernel, job, _ in calls._calls:
            run = ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * 4)(get_address(kernel))
            for chunk in reversed(range(chunks)):
                # These are NaNs, which show any use of another chunk's leftovers.
                scratch[:scratch_bytes] = 255
                run(job.ctypes.data, chunk, chunks, scratch.data_ptr())
        assert scratch[scratch_bytes:].min() == 255, "a kernel overran its scratch memory"

    monkeypatch.setattr(Calls, "__call__", run_all)


@pytest.mark.parametrize(
    "case", ["winograd, large weights", "direct, ragged", "chain, two windows"]
)
@pytest.mark.parametrize("chunks", [1, 7, 150])
def test_any_number_of_chunks(case, chunks, monkeypatch):
    """A machine with many cores cuts a job into more chunks than it has tiles or rows."""
    run_in_chunks(monkeypatch, chunks)
    check_convolution(case, "residual")


# These are named and described like `CASES`, so only those named "chain" must run in bands.
EXTREMES = {
    "chain of short rows": ((8, 16, 1), Shape(None, 3), Shape(16)),
    "chain of many short rows": ((4, 40_000, 1), Shape(None, 3), Shape(16)),
    "chain of long rows": ((3, 5, 3500), Shape(16), Shape(None, 3)),
    "rows too long for bands": ((3, 4, 40_000), Shape(16), Shape(None, 3), Shape(16)),
    "winograd, deepest": ((1024, 48, 48), Shape(64, 3, 2)),
    "direct, deep": ((5000, 13, 13), Shape(16, 3)),
}


@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_shapes_stay_within_the_scratch_memory(case, monkeypatch):
    monkeypatch.setitem(CASES, case, EXTREMES[case])
    run_in_chunks(monkeypatch, 1, SCRATCH_BYTES if "chain" in case else KERNEL_SCRATCH_BYTES)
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


@pytest.mark.parametrize("channels", [3, 85])
def test_pooling_propagates_nan_from_anywhere_in_the_window(channels):
    x = allocate_buffer((1, channels, 7, 9), torch.float32, torch.device("cpu")).normal_()
    x[:, ::2, 3, 4], x[:, 1, 3, 4], x[:, 1, 5:, 7:] = np.nan, np.inf, -np.inf
    want = fused.resample(x, 3, (1, 1), 2, 1)
    got = allocate_buffer(want.shape, torch.float32, x.device)
    resample(x, got, 3, (1, 1), 2, 1).run()
    assert got[0, 0].isnan().sum() == 9
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
