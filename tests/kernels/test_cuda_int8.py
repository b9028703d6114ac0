"""The GPU's int8 kernels equal their references exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.float_layers import Shape, make_conv
from support.int8_layers import CASES, allocate_like_a_plan, check_epilogue, check_sums, make_layer

from dusknet.kernels.buffers import allocate_buffer
from dusknet.kernels.specs import Quantization
from dusknet.ops import fused
from dusknet.ops.int8 import quantize

pytest.importorskip("cuda.bindings")

from dusknet.kernels.cuda import conv_mma, conv_tma


@pytest.mark.parametrize("zero_point", [0, 131])
@pytest.mark.parametrize(
    "case", ["winograd, ragged", "direct", "direct, one pixel", "depthwise", "depthwise, large"]
)
def test_sums(cuda_path, case, zero_point):
    check_sums(*make_layer(case, zero_point, cuda_path), cuda_path)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [31, 64, 257])
@pytest.mark.parametrize("tile", conv_tma._TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_wgmma_tile(cuda_path, force_tile, tile, channels, monkeypatch):
    force_tile(tile)
    case = (channels, 17, tile.pixels // 16 + 1), Shape(tile.filters + 3, 3)
    monkeypatch.setitem(CASES, "tile", case)
    assert "wgmma" in check_sums(*make_layer("tile", 77, cuda_path), cuda_path)


@pytest.mark.parametrize(
    ("tile", "capability", "zero_point"),
    [((2, 1, 2, 2, 1, 32, 3, 1, 3), 86, 0), ((2, 2, 1, 1, 2, 32, 2, 1, 1), 75, 200)],
)
def test_mma(cuda_path, force_mma, tile, capability, zero_point):
    force_mma(conv_mma.Tile(*tile), capability)
    layer = make_layer("winograd, ragged", zero_point, cuda_path)
    assert "CUDA mma" in check_sums(*layer, cuda_path)


@pytest.mark.parametrize(
    ("case", "reads_bytes", "writes_bytes"),
    [
        ("direct, ragged", True, True),
        ("direct, ragged", False, True),
        ("direct", True, False),
        ("depthwise, large", True, True),
    ],
)
def test_epilogue(cuda_path, case, reads_bytes, writes_bytes):
    check_epilogue(case, reads_bytes, writes_bytes, writes_bits=not writes_bytes, path=cuda_path)


# The cubic that approximates mish adds an error of up to 0.0016, which is 8 % of a level here.
@pytest.mark.parametrize(("activation", "share_changed"), [("swish", 0.01), ("mish", 0.08)])
def test_an_activation_is_within_a_level_of_its_reference(cuda_path, activation, share_changed):
    conv, x = make_layer("direct", 100, cuda_path)
    quantization = Quantization(0.02, 14)
    conv = replace(
        conv, scale=conv.scale / 2e4, activation=activation, output_quantization=quantization
    )
    want, _ = fused.fused_convolve(x.cpu(), conv, None)
    y, _ = allocate_like_a_plan(want.shape, quantization, 1, cuda_path)
    cuda_path[0].conv(conv, x, None, y, None).run()
    differences = (y.cpu().int() - want).abs()
    assert len(want.unique()) > 100
    assert differences.max() <= 1 and differences.count_nonzero() < share_changed * y.numel()


def test_all_plans_share_one_copy_of_the_weights(cuda_path, force_mma):
    force_mma(conv_mma.Tile(2, 2, 1, 1, 2, 32, 2, 1), 86)
    conv, x = make_layer("direct", 100, cuda_path)
    y, _ = allocate_like_a_plan((2, conv.count, 11, 10), None, path=cuda_path)
    one, two = (cuda_path[0].conv(conv, x[:n], None, y[:n], None) for n in (1, 2))
    assert one.constants[0] is two.constants[0]


def test_the_mma_epilogue(cuda_path, force_mma):
    force_mma(conv_mma.Tile(2, 2, 1, 1, 2, 32, 2, 1), 86)
    check_epilogue("direct, ragged", reads_bytes=True, writes_bytes=True, path=cuda_path)


@pytest.mark.parametrize(("channels", "pool_size"), [(3, 1), (3, 3), (24, 1)])
def test_a_float_layer_writes_bytes(cuda_path, channels, pool_size):
    (backend, device), quantization = cuda_path, Quantization(0.02, 31)
    conv = make_conv(np.random.default_rng(0), channels, Shape(40, 3))
    conv = replace(conv, pool_size=pool_size, output_quantization=quantization)
    shape = 2, channels, 9, 14
    is_image = channels == 3
    x = backend.allocate_input(shape, device, 1) if is_image else _allocate_fp16(shape, device)
    want, _ = fused.fused_convolve(x.normal_().cpu(), conv, None)
    y, _ = allocate_like_a_plan(want.shape, quantization, 1, cuda_path)
    backend.conv(conv, x, None, y, None).run()
    # Rounding the weights to fp16 can decide a near tie.
    differences = (y.cpu().int() - want).abs()
    assert differences.max() <= 1 and differences.count_nonzero() < 0.05 * y.numel()


def test_quantizing(cuda_path):
    shape, quantization = (2, 45, 5, 21), Quantization(0.25, 77)
    x = _allocate_fp16(shape, cuda_path[1])
    x.copy_(torch.randint(-500, 500, shape) / 8)  # Half of these are ties.
    x[0, 0, 0, :4] = torch.tensor([-np.inf, np.inf, -6e4, 6e4])
    y, _ = allocate_like_a_plan(shape, quantization, 1, cuda_path)
    cuda_path[0].quantize(x, y, quantization).run()
    assert torch.equal(y, quantize(x, quantization))


@pytest.mark.parametrize("geometry", [(5, (1, 1), 4, 1), (1, (1, 1), 0, 2)])
def test_resampling(cuda_path, geometry):
    x = allocate_like_a_plan((2, 48, 7, 9), Quantization(1, 9), 1, cuda_path)[0].random_()
    want = fused.resample(x.float(), *geometry)
    y, _ = allocate_like_a_plan(want.shape, Quantization(1), path=cuda_path)
    cuda_path[0].resample(x, y, *geometry).run()
    assert torch.equal(y, want.byte())


def _allocate_fp16(shape, device):
    return allocate_buffer(shape, torch.float16, device, channel_multiple=8)
