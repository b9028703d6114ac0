"""The CPU's int8 kernels equal their references exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import float_layers
from support.float_layers import CPU, Shape
from support.int8_layers import (
    CASES,
    allocate_like_a_plan,
    check_epilogue,
    check_sums,
    make_layer,
    run_layer,
    to_int8,
)

from dusknet.kernels.backend import import_backend
from dusknet.kernels.cpu import amx
from dusknet.kernels.cpu.int8 import HAS_VNNI
from dusknet.kernels.specs import Quantization
from dusknet.ops import fused
from dusknet.ops.int8 import quantize

BACKEND = import_backend("cpu")
pytestmark = pytest.mark.skipif(not BACKEND.has_int8, reason="needs AVX2")


@pytest.fixture(autouse=True, params=["vectors", "AMX"] if amx.is_available() else ["vectors"])
def units(request, monkeypatch):
    """A CPU with AMX runs every test without it too."""
    monkeypatch.setattr(amx, "is_available", lambda: request.param == "AMX")
    return request.param


@pytest.mark.parametrize("zero_point", [0, 131])
@pytest.mark.parametrize("case", CASES)
def test_sums(case, zero_point, units):
    kernel = check_sums(*make_layer(case, zero_point))
    assert ("Winograd" in kernel) == ("winograd" in case and not HAS_VNNI)
    assert ("AMX" in kernel) == (units == "AMX" and not case.startswith(("depth", "direct, one")))


@pytest.mark.parametrize("case", ["winograd", "direct", "depthwise, large"])
def test_the_largest_numbers_do_not_saturate(case):
    """Random signs that all channels share give the extremes of Winograd's points and weights."""
    (conv, x), rng = make_layer(case, 0), np.random.default_rng(0)
    weight = rng.choice([-1, 1], (*conv.weight.shape[:3], 1)).repeat(conv.weight.shape[3], 3)
    weight[0], weight[1], weight[2::2, ..., 1::2] = 1, -1, 0  # Pairs of 64 and 64, or 127 and 0.
    conv = replace(conv, weight=to_int8(weight))
    x.copy_(torch.from_numpy(rng.choice([0, 255], (2, 1, *x.shape[2:]))))[0] = 255
    check_sums(conv, x)


@pytest.mark.parametrize(("channels", "fits"), [(228, True), (229, False)])
def test_winograd_is_used_only_where_no_input_can_overflow_it(channels, fits, monkeypatch):
    monkeypatch.setitem(CASES, "deep", ((channels, 8, 8), Shape(32, 3)))
    conv, x = make_layer("deep", 0)
    conv.weight[0], conv.weight[1] = 64, -64
    assert ("Winograd" in check_sums(conv, x.fill_(255))) == (fits and not HAS_VNNI)


@pytest.mark.parametrize("writes_bytes", [False, True])
@pytest.mark.parametrize("reads_bytes", [False, True])
@pytest.mark.parametrize(
    "case", ["winograd, ragged", "direct, ragged", "direct, long rows", "depthwise, large"]
)
def test_epilogue(case, reads_bytes, writes_bytes):
    check_epilogue(case, reads_bytes, writes_bytes)


@pytest.mark.parametrize(
    "case", ["winograd, strided", "two pixels per vector", "chain, narrow", "depthwise"]
)
def test_a_float_layer_writes_bytes(case):
    (channels, *sides), *shapes = float_layers.CASES[case]
    rng, convs = np.random.default_rng(0), []
    for shape in shapes:
        convs.append(float_layers.make_conv(rng, convs[-1].count if convs else channels, shape))
    quantization = Quantization(0.02, 30)
    conv = replace(convs[-1], earlier=tuple(convs[:-1]), output_quantization=quantization)
    x = allocate_like_a_plan((2, channels, *sides), None, convs[0].padding)[0].normal_()
    want, _ = fused.fused_convolve(x, conv, None)
    y, _ = allocate_like_a_plan(want.shape, quantization, 1)
    run_layer(conv, x, y)
    differences = (y.int() - want).abs()  # The floats' own rounding can decide a near tie.
    assert differences.max() <= 1 and differences.count_nonzero() < 0.002 * y.numel()


def test_packed_bits_beside_the_floats():
    check_epilogue("direct, ragged", reads_bytes=True, writes_bytes=False, writes_bits=True)


@pytest.mark.parametrize(("channels", "is_image"), [(1, True), (3, True), (3, False), (45, False)])
def test_quantizing(channels, is_image):
    shape, quantization = (2, channels, 5, 21), Quantization(0.25, 77)
    x = BACKEND.allocate_input(shape, CPU, 0) if is_image else allocate_like_a_plan(shape, None)[0]
    x.copy_(torch.randint(-500, 500, shape, generator=torch.Generator()) / 8)  # Half are ties.
    x[0, 0, 0, :6] = torch.tensor([-np.inf, np.inf, -1e30, 1e30, -4e6, -1e7])
    y, _ = allocate_like_a_plan(shape, quantization, 1)
    BACKEND.quantize(x, y, quantization).run()
    assert torch.equal(y, quantize(x, quantization))


@pytest.mark.parametrize("geometry", [(2, (2, 2), 1, 1), (5, (1, 1), 4, 1), (1, (1, 1), 0, 2)])
@pytest.mark.parametrize("channels", [4, 300])
def test_resampling(channels, geometry):
    x = allocate_like_a_plan((2, channels, 7, 9), Quantization(1), 1)[0].random_()
    want = fused.resample(x.float(), *geometry)
    y, _ = allocate_like_a_plan(want.shape, Quantization(1))
    BACKEND.resample(x, y, *geometry).run()
    assert torch.equal(y, want.byte())
