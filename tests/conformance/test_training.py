import json

import pytest
import torch
from support.recordings import Case, case_names, error

from dusknet import Trainer
from dusknet.devices import compute_on
from dusknet.formats.cfg import read_cfg
from dusknet.model.layers.base import LossContext, LossLayer, WeightsLayout
from dusknet.model.settings import read_settings
from dusknet.training.schedule import compute_learning_rate

every_case = pytest.mark.parametrize("name", case_names("training"))


def copy_weights(net):
    return [
        t.detach().cpu().double()
        for layer in net.layers
        for t in layer.list_stored(WeightsLayout())
    ]


def train(case, device, precision):
    """Train for three steps. Return the network and the largest error in the costs."""
    net = case.network().to(device)
    trainer = Trainer(net, precision=precision)
    errors = []
    for step in range(3):
        cost = trainer.step(case.arrays[f"input_{step}"].numpy(), case.arrays[f"truth_{step}"])
        errors.append(error(cost, case.arrays[f"cost_{step}"]))
        assert trainer.rate == pytest.approx(float(case.arrays[f"rate_{step}"]), rel=1e-4)
    return net, max(errors)


@every_case
def test_three_steps(recordings, name, any_path):
    case = Case(recordings / "training" / name)
    net, cost_error = train(case, any_path, "fp32")
    after = case.network("after.weights")
    assert cost_error <= case.tolerance
    assert net.seen == after.seen
    for got, want, before in zip(*map(copy_weights, (net, after, case.network())), strict=True):
        assert (got - want).abs().max() <= case.tolerance * (want - before).abs().max() + 1e-6


@pytest.mark.gpu
@every_case
def test_half_precision_tracks(recordings, name):
    """The bound is loose: in such small networks, one sign flip at a leaky ReLU is an 8 % error."""
    case = Case(recordings / "training" / name)
    net, cost_error = train(case, "cuda", "fp16")
    got, want, before = (
        torch.cat([tensor.flatten() for tensor in copy_weights(one)])
        for one in (net, case.network("after.weights"), case.network())
    )
    assert cost_error <= 0.01
    assert (got - want).norm() <= 0.1 * (want - before).norm()


@every_case
def test_first_delta(recordings, name, any_path):
    case = Case(recordings / "training" / name)
    net = case.network().to(any_path)
    size = net.settings.batch // net.settings.subdivisions
    losses = [i for i, layer in enumerate(net.layers) if isinstance(layer, LossLayer)]
    deltas = {index: [] for index in losses}
    parts = (case.arrays[key].to(any_path).split(size) for key in ("input_0", "truth_0"))
    for images, truth in zip(*parts, strict=True):
        net.seen += size
        context = LossContext(images.shape[2:], torch.tensor(net.seen, device=any_path))
        with torch.no_grad(), compute_on(any_path):
            outputs = net.layer_outputs(images)
            for i in losses:
                deltas[i].append(net.layers[i].delta(outputs[i - 1], truth, context)[0])

    last = net.layers[losses[-1]]
    # The delta of a [cost] layer was recorded before its `scale` was applied.
    scale = last.options.scale if last.section.name == "cost" else 1
    assert error(torch.cat(deltas[losses[-1]]) / scale, case.arrays["delta"]) <= case.tolerance
    for i in net.heads:
        if f"delta_{i}" in case.arrays:
            assert error(torch.cat(deltas[i]), case.arrays[f"delta_{i}"]) <= case.tolerance


def test_the_delta_that_a_discriminator_passes_back(recordings):
    case = Case(recordings / "training/logistic_discriminator")
    x = case.arrays["input_0"].requires_grad_()
    case.network().loss(x, case.arrays["truth_0"]).backward()
    assert error(-x.grad, case.arrays["input_delta"]) <= case.tolerance


def test_schedules(recordings, tmp_path):
    schedules = json.loads((recordings / "training/schedules.json").read_text())
    assert len(schedules) == 13
    for schedule in schedules:
        options = "\n".join(f"{key}={value}" for key, value in schedule["net"].items())
        (tmp_path / "a.cfg").write_text(f"[net]\nwidth=1\nheight=1\nchannels=1\n{options}\n[avg]")
        settings = read_settings(read_cfg(tmp_path / "a.cfg")[0])
        rates = [compute_learning_rate(settings, iteration) for iteration in schedule["iterations"]]
        assert rates == pytest.approx(schedule["rates"], rel=1e-4, abs=1e-12), schedule["name"]
