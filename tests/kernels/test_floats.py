"""The CPU's float kernels against the PyTorch references."""

import numpy as np
import pytest
import torch
from support.float_layers import CASES, check_convolution
from support.recordings import error

from dusknet.kernels.buffers import allocate_buffer
from dusknet.kernels.cpu.convolution import convolve
from dusknet.kernels.cpu.resample import resample
from dusknet.kernels.specs import ConvSpec
from dusknet.ops import fused
from dusknet.ops.activations import activate


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", CASES)
def test_convolution(case, seed):
    check_convolution(case, seed)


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
@pytest.mark.parametrize("channels", [3, 40])
def test_resampling(channels, geometry):
    x = allocate_buffer((2, channels, 7, 9), torch.float32, torch.device("cpu"), 1).normal_(-3)
    want = fused.resample(x, *geometry)
    got = allocate_buffer(want.shape, torch.float32, x.device)
    resample(x, got, *geometry).run()
    assert error(got, want) == 0
