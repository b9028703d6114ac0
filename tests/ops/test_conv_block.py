"""The fused convolution and batch norm, compared with PyTorch's in double precision."""

import pytest
import torch
from support.launches import launching
from support.recordings import error

from dusknet.ops.batch_norm import batch_norm
from dusknet.ops.convolve import ConvBlock, Geometry, convolve

FIRST = "first_layer: _pad_image _sum_image_moments _convolve_image _correlate_image"
POINTWISE = "pointwise: _pointwise _pointwise_gradients"
STRIDED = "strided_gradient: _strided_gradient"
# Each row has the kernels that must run, the input's shape, and the filters, size and stride.
LAYERS = [
    (FIRST, (2, 3, 9, 19), 32, 3, 1),
    (FIRST, (3, 1, 11, 7), 5, 3, 2),
    (FIRST, (2, 3, 10, 13), 24, 7, 2),
    (FIRST, (2, 2, 9, 8), 16, 2, 3),
    (POINTWISE, (3, 16, 7, 9), 48, 1, 1),
    (POINTWISE, (1, 96, 5, 7), 16, 1, 1),
    ("pointwise: _pointwise", (2, 144, 3, 5), 160, 1, 1),
    (STRIDED, (3, 16, 10, 14), 48, 3, 2),
    (STRIDED, (2, 32, 2, 6), 16, 3, 2),
    ("batch_norm: _input_gradient", (2, 32, 3, 6), 16, 3, 1),
]
REAL_LAYERS = [
    (FIRST, (8, 3, 416, 416), 32, 3, 2),
    (FIRST, (4, 3, 608, 600), 32, 3, 1),
    (FIRST, (4, 3, 480, 640), 64, 7, 2),
    (POINTWISE, (5, 64, 104, 103), 64, 1, 1),
    (POINTWISE, (5, 128, 76, 75), 64, 1, 1),
    (POINTWISE, (5, 64, 76, 75), 128, 1, 1),
    ("pointwise: _pointwise", (7, 128, 52, 52), 128, 1, 1),
    ("pointwise: _pointwise", (7, 1024, 19, 19), 512, 1, 1),
    (STRIDED, (3, 32, 208, 206), 64, 3, 2),
    ("batch_norm: _input_gradient", (3, 32, 104, 104), 32, 3, 1),
]


def make_block(x, filters, size, stride, activation="mish"):
    weight = torch.randn(filters, x.shape[1], size, size, device=x.device) / size
    # Rounding the weights leaves only the activations' rounding to differ from the reference.
    weight = (weight / x.shape[1] ** 0.5).to(x.dtype).float()
    scale, bias, *running = torch.rand(4, filters, device=x.device) + 0.5
    parameters = (each.clone().requires_grad_() for each in (weight, scale, bias))
    geometry = Geometry((stride, stride), size // 2)
    return ConvBlock(x, *parameters, geometry, activation, tuple(running), 0.1, False)


def run_reference(block, x):
    """Return the block's output for `x`, the parameters that it used, and the statistics."""
    weight, scale, bias = (each.detach().double().requires_grad_() for each in block[1:4])
    running = tuple(each.double() for each in block.running)
    z = convolve(x, weight, None, block.geometry)
    y = batch_norm(z, scale, bias, running, block.activation, not block.frozen, momentum=0.1)
    return y, [weight, scale, bias], running


def run(block, recompute_from=None, readers=1):
    from dusknet.ops.conv_block import run_conv_block

    return run_conv_block(block, [(0, block.allocate(block.shape[1]))] * readers, recompute_from)


def check(kernels, shape, filters, size, stride, device, dtype, tolerance):
    module_name, names = kernels.split(":")
    module = pytest.importorskip(f"dusknet.kernels.triton.{module_name}")
    x = torch.rand(shape, device=device).to(dtype, memory_format=torch.channels_last)
    inputs = [] if kernels == FIRST else [x.requires_grad_()]
    block, exact = make_block(x, filters, size, stride), x.detach().double().requires_grad_()
    want, parameters, running = run_reference(block, exact)
    dys = torch.randn(2, *want.shape, device=device).to(dtype) + 0.3
    wanted = torch.autograd.grad(want, [*parameters, exact], dys.double().sum(0))
    with launching(*(getattr(module, name) for name in names.split())):
        results, _ = run(block, readers=2)
        gradients = torch.autograd.grad(results, [*block[1:4], *inputs], list(dys))
    pairs = zip((results[0], *block.running, *gradients), (want, *running, *wanted), strict=False)
    errors = [error(*pair) for pair in pairs]
    assert all(each < tolerance for each in errors), errors


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_awkward_shapes(triton_device, layer):
    check(*layer, triton_device, torch.float16, 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", REAL_LAYERS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_real_sizes_on_a_gpu(monkeypatch, layer, dtype, tolerance):
    monkeypatch.setattr("dusknet.ops.conv_kernels._suits_tma", lambda *_: False)
    check(*layer, "cuda", dtype, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 32, 1, 1), (2, 96, 31, 1), (3, 64, 40, 50)])
@pytest.mark.parametrize("size", [1, 3])
def test_the_gpus_own_choice_of_forward_kernel(shape, size):
    check("batch_norm: _finish_moments", shape, 64, size, 1, "cuda", torch.float16, 3e-3)


@pytest.mark.parametrize("size", [1, 3])
def test_an_input_is_recomputed_from_the_layer_before(triton_device, size):
    x = torch.randn(2, 16, 5, 7, device=triton_device).half()
    (y,), normalized = run(make_block(x, 48, 1, 1))
    block = make_block(y, 16, size, 1)
    dy = torch.randn(block.shape, device=triton_device).half()
    saved, recomputed = (
        torch.autograd.grad(run(block, given)[0], block[:4], dy) for given in (None, normalized)
    )
    assert max(error(*pair) for pair in zip(recomputed, saved, strict=True)) < 1e-3


def test_a_frozen_first_layer_uses_the_running_statistics(triton_device):
    x = torch.rand(2, 3, 6, 7, device=triton_device).half()
    block = make_block(x, 8, 3, 1)._replace(frozen=True)
    with torch.no_grad():
        assert error(run(block)[0][0], run_reference(block, x.double())[0]) < 1e-3
