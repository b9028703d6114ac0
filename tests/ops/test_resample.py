import pytest
import torch
from support.launches import launching

from dusknet.ops.resample import max_pool


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(2, 2, 1), (2, 1, 1), (3, 2, 2), (3, 2, 0), (5, 1, 4), (2, 3, 1)],
)
@pytest.mark.parametrize("channels", [3, 72])
def test_kernel_equals_pytorch(triton_device, size, stride, padding, channels):
    from dusknet.kernels.triton import max_pool as kernels

    # Small whole numbers give many ties for the maximum, and their sums are exact.
    wide = torch.randint(-9, 3, (2, 7, 6, channels + 5), device=triton_device).permute(0, 3, 1, 2)
    results = []
    with launching(kernels._pool, kernels._unpool):
        for dtype in torch.float16, torch.float64:
            x = wide.to(dtype)[:, 2:-3].requires_grad_()
            y = max_pool(x, size, (stride, stride), padding)
            results.append((y, *torch.autograd.grad(y, x, y.detach() + 1)))
    for got, want in zip(*results, strict=True):
        assert torch.equal(got.double(), want)
