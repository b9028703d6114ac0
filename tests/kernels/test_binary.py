"""The CPU's and the GPU's binary kernels against the PyTorch references."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.convolutions import (
    check_sums,
    check_thresholds,
    random_case,
    run_conv,
    to_buffer,
    with_epilogue,
)
from support.recordings import error

from dusknet.kernels.backend import import_backend
from dusknet.kernels.buffers import allocate_buffer
from dusknet.kernels.specs import ConvSpec, Rounding
from dusknet.ops import binary, fused

CASES = 36 if torch.cuda.is_available() else 18  # Each case compiles a kernel of its own.


@pytest.mark.parametrize("seed", range(CASES))
def test_sums_are_exact(binary_path, seed):
    check_sums(binary_path, seed)


@pytest.mark.parametrize("seed", range(CASES, CASES * 3 // 2))
def test_integer_thresholds_give_the_same_bits_as_floats(binary_path, seed):
    check_thresholds(binary_path, seed)


@pytest.mark.parametrize("words", [15, 2047, 2048])
def test_the_cpu_counts_a_mismatch_in_every_bit(words):
    """On AVX2, the counts pass through nibbles, bytes and 16-bit numbers, and none may overflow."""
    weight = np.arange(3).reshape(3, 1, 1, 1).repeat(32 * words, 3) > 0
    conv = ConvSpec(weight, np.ones(3, np.float32), np.zeros(3, np.float32), (1, 1), 0)
    x = -torch.randint(2, (1, 1, 12, 12), dtype=torch.int32).expand(-1, words, -1, -1)
    sums, _ = run_conv((import_backend("cpu"), x.device), conv, x, torch.float32)
    assert torch.equal(sums.double(), fused.fused_convolve(x, conv, None)[0])


@pytest.mark.parametrize("writes_floats", [False, True])
@pytest.mark.parametrize("seed", [2, 3])
def test_a_shortcut_and_both_outputs_in_one_kernel(binary_path, seed, writes_floats):
    conv, x = random_case(seed)
    conv = with_epilogue(conv)
    residual = torch.randint(-9, 9, fused.fused_convolve(x, conv, None)[0].shape) / 4
    want, want_bits = fused.fused_convolve(x, conv, residual)
    out_dtype = torch.float32 if writes_floats else None
    got, bits = run_conv(binary_path, conv, x, out_dtype, True, residual)
    assert torch.equal(bits, want_bits) and (got is None or torch.equal(got.double(), want))


def test_two_minus_zeros_add_up_to_a_positive(binary_path):
    conv, x = random_case(2)
    conv = replace(with_epilogue(conv), slope=0.0)
    residual = torch.full(fused.fused_convolve(x, conv, None)[0].shape, -0.0)
    _, bits = run_conv(binary_path, conv, x, None, True, residual)
    assert torch.equal(bits, binary.pack_bits(torch.ones_like(residual)))


# On a GPU with a single SM, these shapes make `choose_tile` return each of its larger tiles.
@pytest.mark.parametrize(
    ("channels", "count", "side"),
    [
        *((33, 20, 15), (33, 20, 27), (32, 64, 9), (64, 72, 9)),
        *((64, 128, 14), (256, 128, 14), (512, 256, 11), (300, 72, 19)),
    ],
)
@pytest.mark.parametrize("shortcut", [False, True])
def test_the_tiles_of_a_busy_gpu(cuda_path, monkeypatch, channels, count, side, shortcut):
    from dusknet.kernels.cuda import driver

    gpu = driver.get_gpu_info(cuda_path[1])._replace(multiprocessors=1)
    monkeypatch.setattr(driver, "get_gpu_info", lambda _: gpu)
    weight = np.random.default_rng(0).random((count, 3, 3, channels)) < 0.5
    conv = with_epilogue(ConvSpec(weight, None, None, stride=(1, 1), padding=1))
    x = binary.pack_bits(torch.randn(1, channels, side, side))
    residual = torch.randint(-9, 9, (1, count, side, side)) / 4 if shortcut else None
    want, want_bits = fused.fused_convolve(x, conv, residual)
    got, bits = run_conv(cuda_path, conv, x, torch.float32 if shortcut else None, True, residual)
    assert torch.equal(bits, want_bits) and (got is None or torch.equal(got.double(), want))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_are_rounded_once(cuda_path, dtype):
    conv, x = random_case(3)
    conv = with_epilogue(conv)
    residual = torch.randint(-9, 9, fused.fused_convolve(x, conv, None)[0].shape).to(dtype)
    got, _ = run_conv(cuda_path, conv, x, dtype, residual=residual)
    assert torch.equal(got, fused.fused_convolve(x, conv, residual)[0].to(dtype))


@pytest.mark.parametrize("shortcut", [False, True])
def test_rounding_as_in_training(cuda_path, shortcut):
    """Many values lie on a threshold only once they are rounded, so the rounding decides bits.

    Without a shortcut, those are the sums of 6. With one, they are the outputs near 4096.
    """
    rng, ones = np.random.default_rng(0), np.ones(45, np.float32)
    magnitude = rng.uniform(0.1, 0.2, 45).astype(np.float16)
    rounding = Rounding(*np.float32([6 * magnitude, magnitude]))
    conv = ConvSpec(rng.random((45, 3, 3, 8)) > 0.5, ones, 0 * ones, (1, 1), 1, rounding=rounding)
    x, residual = binary.pack_bits(torch.randn(2, 8, 7, 9)), None
    if shortcut:
        conv = replace(conv, bits_affine=np.stack([ones, -4096 * ones]))
        residual = torch.full((2, 45, 7, 9), 4096).half()
    want, want_bits = fused.fused_convolve(x, conv, residual)
    got, bits = run_conv(cuda_path, conv, x, torch.float16 if shortcut else None, True, residual)
    assert torch.equal(bits, want_bits) and (got is None or torch.equal(got, want.half()))
    folded = replace(conv, scale=rounding.magnitude, bias=-rounding.mean, rounding=None)
    assert not torch.equal(bits, fused.fused_convolve(x, folded, residual)[1])


@pytest.mark.parametrize(("channels", "size", "count"), [(3, 3, 32), (3, 3, 13), (1, 5, 70)])
@pytest.mark.parametrize(("stride", "writes_floats"), [((1, 2), True), ((2, 1), False)])
def test_a_first_layer_in_floats(binary_path, channels, size, count, stride, writes_floats):
    dtype = binary_path[0].image_dtype
    weight = np.random.default_rng(0).integers(-8, 9, (count, size, size, channels)) / 8
    ones = np.ones(count, np.float32)
    conv = replace(random_case(0)[0], weight=weight.astype(np.float32), scale=ones, bias=-ones)
    conv = replace(conv, stride=stride, padding=size // 2, pad_value=0, slope=0.125)
    x = (torch.randint(16, (2, channels, 5, 41)) / 16).to(dtype)
    want, want_bits = fused.fused_convolve(x, conv, None)
    got, bits = run_conv(binary_path, conv, x, dtype if writes_floats else None, packed=True)
    assert torch.equal(bits, want_bits) and (got is None or error(got, want) < 1e-3)


@pytest.mark.parametrize("channels", [1, 33, 96])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_packing_counts_both_zeros_as_positive(binary_path, channels, layout):
    backend, device = binary_path
    x = torch.randn(2, channels, 5, 7).round().contiguous(memory_format=layout)
    want = binary.pack_bits(x)
    x, got = x.to(device), allocate_buffer(want.shape, torch.int32, device, halo=1)
    backend.pack_bits(x, got).run()
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("window", [(2, (2, 2), 1), (2, (1, 1), 1), (5, (1, 3), 4), (3, (2, 2), 0)])
def test_pooling(binary_path, window):
    backend, device = binary_path
    x = binary.pack_bits(torch.randn(2, 70, 7, 9) - 1.5)
    want = binary.pool_bits(x, *window)
    x, got = to_buffer(x, device), allocate_buffer(want.shape, torch.int32, device, halo=1)
    backend.pool_bits(x, got, *window).run()
    assert torch.equal(got.cpu(), want)


def test_thresholds_after_a_shortcut(binary_path):
    """The residual and the output are fp16 on a GPU. Powers of 2 keep the arithmetic exact."""
    (backend, device), rng = binary_path, np.random.default_rng(0)
    bias, *affine = rng.integers(-8, 8, (3, 45)).astype(np.float32) / 4
    weight, scale = rng.random((45, 3, 3, 40)) > 0.5, np.full(45, 0.125, np.float32)
    conv = ConvSpec(weight, scale, bias, (1, 1), 1, 0.5, bits_affine=np.stack(affine))
    x = to_buffer(binary.pack_bits(torch.randn(2, 40, 7, 9)), device, halo=1)
    bits = allocate_buffer((2, 2, 7, 9), torch.int32, device, halo=1)
    y = allocate_buffer((2, 45, 7, 9), backend.image_dtype, device, 0, 8).random_(-4, 4)
    want, want_bits = fused.fused_convolve(x.cpu(), conv, y.cpu())
    backend.conv(conv, x, y, y, bits).run()
    assert torch.equal(y.cpu().double(), want) and torch.equal(bits.cpu(), want_bits)
