"""Hopper's convolution in training, whose epilogue sums the outputs for batch norm."""

import pytest
import torch
import torch.nn.functional as F
from support.recordings import error


def check(device, shape, filters, size, stride, dtype=torch.float16, tolerance=1e-3):
    from dusknet.kernels.cuda import conv_training, driver

    if driver.get_gpu_info(device).capability != 90:
        pytest.skip("needs Hopper")
    x, weight = (
        torch.randn(each, device=device).to(dtype, memory_format=torch.channels_last)
        for each in (shape, (filters, shape[1], size, size))
    )
    want = F.conv2d(x.double(), weight.double(), None, stride, size // 2)
    z = torch.full_like(want, torch.nan, dtype=dtype, memory_format=torch.channels_last)
    partials = conv_training.convolve(x, weight, z, stride, size // 2)
    assert error(z, want) < tolerance
    for got, power in zip(partials.sum(0), (1, 2), strict=True):
        assert error(got, z.double().pow(power).sum((0, 2, 3))) < 1e-4


@pytest.mark.parametrize(
    "layer", [((3, 32, 15, 13), 96, 1, (1, 1)), ((2, 64, 5, 9), 128, 3, (2, 1))], ids=str
)
def test_awkward_shapes(cuda_path, layer):
    check(cuda_path[1], *layer)


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [32, 64, 384, 512])
@pytest.mark.parametrize("shape", [(2, 96, 9, 7), (9, 128, 61, 67)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 1e-2)])
def test_every_tile_on_a_gpu(shape, filters, dtype, tolerance):
    check(torch.device("cuda", 0), shape, filters, 3, (1, 1), dtype, tolerance)
