import pytest
import torch
from support.launches import launching

from dusknet.ops.resample import max_pool, upsample


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [
        (2, (2, 2), 1),
        (2, (1, 1), 1),
        (3, (2, 2), 2),
        (3, (2, 1), 0),
        (5, (1, 2), 4),
        (2, (3, 3), 1),
    ],
)
@pytest.mark.parametrize("channels", [3, 72])
def test_kernel_equals_pytorch(triton_device, size, stride, padding, channels):
    from dusknet.kernels.triton import resample as kernels

    # Small whole numbers give many ties for the maximum, and their sums are exact.
    wide = torch.randint(-9, 3, (2, 7, 6, channels + 5), device=triton_device).permute(0, 3, 1, 2)
    results = []
    with launching(kernels._pool, kernels._unpool):
        for dtype in torch.float16, torch.float64:
            x = wide.to(dtype)[:, 2:-3].requires_grad_()
            y = max_pool(x, size, stride, padding)
            results.append((y, *torch.autograd.grad(y, x, y.detach() + 1)))
    for got, want in zip(*results, strict=True):
        assert torch.equal(got.double(), want)


@pytest.mark.parametrize("factor", [2, 3])
def test_upsampling_equals_pytorch(triton_device, factor):
    from dusknet.kernels.triton import resample as kernels

    x = torch.randint(-9, 9, (2, 70, 3, 5), device=triton_device)
    concat = torch.randint(-9, 9, (2, 3 * factor, 5 * factor, 80), device=triton_device)
    results = []
    with launching(kernels._upsample):
        for dtype in torch.float16, torch.float64:
            y = upsample(given := x.to(dtype).requires_grad_(), factor)
            dy = concat.to(dtype).permute(0, 3, 1, 2)[:, 4:74]
            results.append((y, *torch.autograd.grad(y, given, dy)))
    for got, want in zip(*results, strict=True):
        assert torch.equal(got.double(), want)
