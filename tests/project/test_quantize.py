"""Calibration, the estimate of each layer's error, and the choice of int8 layers."""

import numpy as np
import pytest
import torch
from support.binary_networks import FLOAT, LAST, XNOR, make_binary_network

from dusknet import DusknetError
from dusknet.kernels.specs import Quantization
from dusknet.model.layers.base import Shape
from dusknet.ops.int8 import fake_quantize, fake_quantize_weights, quantize_weights
from dusknet.project.quantize.calibration import Statistics, choose_quantization
from dusknet.project.quantize.selection import choose_blocks, list_candidates
from dusknet.project.quantize.sensitivity import estimate_errors


def calibrate(values, may_clip=True):
    statistics = Statistics(Shape(1, 1, len(values)), may_clip)
    statistics.add(values.view(1, 1, 1, -1), np.random.default_rng(0))
    return choose_quantization([statistics])


@pytest.mark.parametrize("slope", [0, 0.1, 1])
def test_no_other_range_has_much_less_squared_error(slope):
    x = torch.nn.functional.leaky_relu(torch.distributions.Laplace(0, 3).sample([30_000]), slope)
    chosen, whole = calibrate(x), calibrate(x, may_clip=False)
    others = [
        Quantization(whole.scale * factor, min(max(whole.zero_point + shift, 0), 255))
        for factor in np.linspace(0.5, 1.1, 13)
        for shift in range(-20, 21, 4)
    ]
    errors = [float((fake_quantize(x, each) - x).square().mean()) for each in (chosen, *others)]
    assert errors[0] < 1.03 * min(errors)


def test_outliers_are_clipped_unless_that_is_forbidden():
    x = torch.cat([torch.rand(30_000), torch.tensor([20.0])])
    assert fake_quantize(x, calibrate(x)).max() < 19.5
    x = torch.cat([torch.rand(3_000_000), x])  # Only one value in a hundred is sampled.
    assert float(fake_quantize(x, calibrate(x, may_clip=False)).max()) == pytest.approx(
        20, abs=0.01
    )


@pytest.mark.parametrize("value", [0.0, 1e-30, -2.0, 1e15])
def test_a_constant_tensor_survives(value):
    x = torch.full([100], value)
    torch.testing.assert_close(fake_quantize(x, calibrate(x)), x, rtol=0.01, atol=0)


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_rounded_weights_fit_avx2_and_round_to_themselves(channels):
    weight, gain = torch.randn(200, channels, 3, 3), torch.randn(200, 1, 1, 1)
    weight[0] = 0
    integers, _ = quantize_weights(weight)
    assert all(pair.int().sum(1).abs().max() <= 128 for pair in integers.split(2, 1))
    again, _ = quantize_weights(fake_quantize_weights(weight) * gain)
    assert torch.equal(again, integers * gain.sign().char())


@pytest.fixture
def detectors(tmp_path):
    """Return a detector, and a copy whose second layer is int8."""
    sections = [FLOAT(16), FLOAT(16), "[convolutional] filters=14 activation=linear"]
    sections += ["[yolo] num=2 classes=2"]
    net = make_binary_network(tmp_path, *sections)
    sections[1] += " int8_scale=0.05 int8_zero_point=60"
    int8_net = make_binary_network(tmp_path, *sections)
    int8_net.load_state_dict(net.state_dict())
    return net, int8_net


def test_the_estimated_error_is_near_the_true_one(detectors):
    net, int8_net = detectors
    x = torch.rand(30, 3, 12, 20)
    (boxes, objectness, classes), after = (each.decode(each(x)) for each in (net, int8_net))
    scores, new_scores = objectness * classes.amax(2), after[1] * after[2].amax(2)
    squares = ((after[0] - boxes) / boxes[..., 2:].tile(2)).square().sum(2)
    squares += (new_scores - scores).square()
    want = (squares * scores.square()).sum() / (5 * scores.square().sum())
    errors = estimate_errors(net, {1: int8_net.layers[1]}, x.split(1))
    assert errors[1] == pytest.approx(float(want), rel=0.3)


@pytest.mark.parametrize("log_size", [-25, 100])
def test_wild_boxes_on_the_background_do_not_count(detectors, log_size):
    net, int8_net = detectors
    x, bias, errors = torch.rand(4, 3, 12, 20), net.layers[2].bias, []
    bias[4] = -9  # The first anchor sees no object.
    for log_width in 0, log_size:
        bias[2] = log_width
        errors.append(estimate_errors(net, {1: int8_net.layers[1]}, x.split(1))[1])
    assert errors[1] == pytest.approx(errors[0], rel=0.01)


def test_layers_that_hurt_most_or_gain_nothing_stay_in_floats(tmp_path):
    depthwise = FLOAT(16) + " groups=16"
    sections = FLOAT(16), depthwise, FLOAT(16), depthwise, FLOAT(16), "[shortcut] from=2", FLOAT(16)
    net = make_binary_network(tmp_path, *sections)
    candidates = list_candidates(net)
    assert candidates == [[2], [3], [4, 5], [6]]
    errors = dict.fromkeys(range(7), 0.0)
    assert choose_blocks(net, candidates, errors | {5: 1.0}) == [[2], [3], [6]]
    assert choose_blocks(net, candidates, errors | {2: np.nan}) == [[4, 5], [6]]
    with pytest.raises(DusknetError, match="both accurate enough and faster"):
        choose_blocks(net, candidates, dict.fromkeys(errors, 1.0))


def test_a_network_with_nothing_to_gain_is_refused(tmp_path):
    with pytest.raises(DusknetError, match="no convolution that would be faster"):
        list_candidates(make_binary_network(tmp_path, FLOAT(32), FLOAT(32), XNOR(32), LAST))
