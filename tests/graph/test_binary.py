"""Bit-packed inference, compared with the network's own forward."""

import pytest
import torch
from support.binary_networks import FLOAT, LAST, POOL, XNOR, make_binary_network
from support.recordings import error

from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.inference.explain import explain

ADD = "[shortcut] from=-3 activation=linear"
# Each entry has a network's sections, and what each step writes from the first XNOR step on.
NETWORKS = {
    "pooled": (
        [FLOAT(16), POOL, XNOR(33), POOL, XNOR(64), "[maxpool] size=2 stride=1", XNOR(8)],
        ["bits", "bits", "bits", "bits", "bits", "floats"],
    ),
    "residual": (
        [FLOAT(32), XNOR(40), *[XNOR(20) + " size=1", XNOR(40), ADD] * 2, XNOR(8) + " stride=2"],
        ["floats and bits", "bits", "floats and bits", "bits", "bits", "floats"],
    ),
    "learned thresholds": (
        [FLOAT(40), XNOR(40), "[shortcut] from=-2", *["[batchnorm]", XNOR(40), ADD] * 2, XNOR(8)],
        ["floats and bits", "floats and bits", "bits", "floats"],
    ),
    "concat": (
        [FLOAT(8), XNOR(45), POOL, XNOR(32), "[upsample]", "[route] layers=-1,1", XNOR(8)],
        ["bits", "bits", "bits", "bits", "bits", "floats"],
    ),
}
ODD_NETWORKS = {
    "an unaligned route": [FLOAT(8), XNOR(45), XNOR(9), "[route] layers=-2,-1", XNOR(8)],
    "a route's group": [FLOAT(8), XNOR(64), "[route] layers=-1 groups=2 group_id=1", XNOR(8)],
    "a float shortcut": [FLOAT(8), FLOAT(24), XNOR(7), XNOR(24), ADD, XNOR(8)],
    "a shortcut read twice": [FLOAT(8), XNOR(24), XNOR(7), XNOR(24), ADD, "[route] layers=-1,1"],
    "a shortcut from later": [
        FLOAT(8),
        XNOR(9),
        "[route] layers=0",
        XNOR(9),
        "[route] layers=1",
        "[shortcut] from=3",
    ],
    "a shortcut of the input": [FLOAT(8), XNOR(32), XNOR(32), "[shortcut] from=-2", XNOR(8)],
    "signs before and after a batch norm": [
        *(FLOAT(9), XNOR(9), "[shortcut] from=-2", XNOR(9), "[route] layers=2", "[batchnorm]"),
        *(XNOR(9), "[route] layers=3,6"),
    ],
    "a batch norm with no shortcut": [FLOAT(8), XNOR(9), "[batchnorm]", XNOR(8)],
    "a pool as a shortcut": [FLOAT(32), POOL, XNOR(32), "[shortcut] from=-2", XNOR(8)],
    "two halos": [
        FLOAT(8),
        XNOR(9) + " size=5",
        "[route] layers=0",
        XNOR(9),
        "[route] layers=1,3",
    ],
    "float successors": [FLOAT(8), XNOR(32), FLOAT(32), "[shortcut] from=-2", FLOAT(9), LAST],
    "three branches": [
        XNOR(9),
        "[route] layers=0",
        XNOR(9),
        "[route] layers=0",
        XNOR(9),
        "[shortcut] from=2",
    ],
    "relu": [FLOAT(8), XNOR(9) + " activation=relu", XNOR(8)],
    "mish": [FLOAT(8) + " activation=mish", XNOR(9) + " activation=mish", XNOR(8)],
    "logistic": [FLOAT(8), XNOR(9) + " activation=logistic", XNOR(8)],
    "no batch norm": [FLOAT(8), XNOR(9) + " batch_normalize=0 size=3 pad=0", XNOR(8)],
    "xnor first": [XNOR(9), XNOR(8), LAST],
    "binary weights alone": [FLOAT(8) + " binary=1", XNOR(8), LAST],
    "groups": [FLOAT(8), XNOR(8) + " groups=2", XNOR(8)],
}


def compare(net, device):
    engine = Engine(net, Target.from_options(device, "fp32"))
    # The first three runs lower, capture and replay one plan. The fourth has a new size.
    for shape in [(2, 3, 12, 20)] * 3 + [(3, 3, 8, 12)]:
        x = torch.rand(shape) - 0.3
        assert error(engine(x)[0], net(x)[0]) < 1e-5
    return engine


@pytest.mark.parametrize("name", NETWORKS)
def test_bits_stay_packed(tmp_path, device, name):
    sections, outputs = NETWORKS[name]
    lines = explain(compare(make_binary_network(tmp_path, *sections), device), 1).splitlines()
    first = next(number for number, line in enumerate(lines) if "xnor" in line)
    labels = "floats and bits", "bits", "floats"
    written = [next(text for text in labels if f" {text}  " in line) for line in lines[first:]]
    assert written == outputs[-len(written) :] and len(outputs) - len(written) <= 1


@pytest.mark.parametrize("name", ODD_NETWORKS)
def test_odd_networks(tmp_path, device, name):
    compare(make_binary_network(tmp_path, *ODD_NETWORKS[name]), device)


@pytest.mark.parametrize("name", ["residual", "learned thresholds", "concat", "a float shortcut"])
def test_the_cuda_backend_runs_the_plan(tmp_path, cuda_path, monkeypatch, name):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    sections = ODD_NETWORKS.get(name) or NETWORKS[name][0]
    assert "Numba" not in explain(compare(make_binary_network(tmp_path, *sections), device), 1)


@pytest.mark.parametrize("option", ["groups=2", "dilation=2"])
def test_explain_gives_the_reason_for_a_fallback(tmp_path, device, option):
    engine = compare(make_binary_network(tmp_path, FLOAT(8), f"{XNOR(8)} {option}"), device)
    assert f"the binary kernels take no {option[:-2]}" in explain(engine, 1)


def test_explain_says_why_floats_are_packed_late(tmp_path):
    engine = compare(make_binary_network(tmp_path, *ODD_NETWORKS["logistic"]), "cpu")
    assert "logistic does not keep its input's sign" in explain(engine, 1)


def test_fp64_weights(tmp_path):
    net, x = make_binary_network(tmp_path, *NETWORKS["residual"][0]), torch.rand(1, 3, 12, 20)
    (want,) = net(x)
    assert error(Engine(net.double(), Target.from_options("cpu"))(x)[0], want) < 1e-5


def test_without_kernels_floats_do_the_work_and_say_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    engine = compare(make_binary_network(tmp_path, *NETWORKS["residual"][0]), "cpu")
    assert "(DUSKNET_KERNELS is plain)" in explain(engine, 1) and len(caplog.records) == 1


@pytest.mark.parametrize(
    "sections",
    [
        [FLOAT(32), XNOR(64), XNOR(64)],
        [FLOAT(72)],
        [FLOAT(72), POOL, XNOR(72), "[shortcut] from=-2"],
        [
            *(FLOAT(32) + " size=5 stride=2", "[maxpool] size=3 stride=2 padding=2"),
            *(XNOR(32), "[shortcut] from=-2", "[batchnorm]", XNOR(32), ADD),
            *(FLOAT(32) + " size=1", XNOR(32), "[shortcut] from=-2"),
        ],
    ],
    ids=["bits alone", "a wide first layer", "with a pool", "float layers and shortcuts"],
)
def test_fp16_rounds_as_training_does(tmp_path, cuda_path, triton_device, monkeypatch, sections):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    net = make_binary_network(tmp_path, *sections, XNOR(8)).to(device)
    x, first = (0.5 + torch.randn(2, 3, 12, 20) / 100).half().to(device), net.layers[0]
    # This mean puts the batch norm thresholds where the convolution's sums are densest.
    first.norm.mean.copy_(first.weight.sum((1, 2, 3)) / 2)
    first.norm.variance.fill_(1e-4)
    # Only layers that come before an XNOR layer round as in training, so compare the last but one.
    last_two = [len(sections) - 1, len(sections)]
    got, _ = Engine(net, Target(device, torch.float16), last_two)(x)
    with torch.no_grad():
        _, (want, _) = net.compute_loss_and_outputs(x, None, None, last_two)
    # Another order of summation changes the last bit of a few values.
    assert (got == want).float().mean() > 0.95


def test_sums_too_large_for_fp16_are_not_rounded(tmp_path, cuda_path, monkeypatch):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    net, x = make_binary_network(tmp_path, FLOAT(8), FLOAT(8), XNOR(8)), torch.rand(2, 3, 12, 20)
    net.layers[1].weight.mul_(1e6)
    net.layers[1].norm.variance.mul_(1e12)
    got, _ = Engine(net, Target(device, torch.float16), [1, 2])(x)
    assert error(got, net.layer_outputs(x)[1]) < 2e-3


@pytest.mark.parametrize("scale", [1, -1])
@pytest.mark.parametrize("mean", [6.005, 6.0078125], ids=["sums tie", "exact in fp16"])
def test_fp16_at_a_threshold(tmp_path, cuda_path, monkeypatch, mean, scale):
    backend, device = cuda_path
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: backend)
    net = make_binary_network(tmp_path, XNOR(8) + " size=2", XNOR(8))
    first, x = net.layers[0], torch.randn(2, 3, 12, 20).half()
    first.weight.sign_().mul_(1 + 2**-10)  # A sum of six weights lies midway between fp16 values.
    first.bias.zero_()
    first.norm.mean.fill_(mean)
    first.norm.scale.fill_(scale)
    (got,), (want,) = Engine(net, Target(device, torch.float16))(x), net(x)
    assert (got.cpu() - want).abs().max() < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pooled", "residual", "concat"])
def test_fp16(tmp_path, name):
    """The first layer's weights and inputs are multiples of 1/8, so rounding flips no bit."""
    net = make_binary_network(tmp_path, *NETWORKS[name][0])
    first = net.layers[0]
    first.norm = None
    first.weight.copy_((first.weight * 8).round() / 8)
    first.bias.fill_(1 / 128)
    x = torch.randint(8, (2, 3, 12, 20)) / 8
    (got,), (want,) = Engine(net, Target.from_options("cuda"))(x), net(x)
    assert ((got.cpu() - want).abs() < 1e-2).float().mean() > 0.97
