"""Each tool by what it promises: the same outputs from the matching input."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from support.binary_networks import FLOAT, XNOR, make_binary_network
from support.projects import network_from

from dusknet.formats.weights import read_weights

DENSE = "[connected] output=4 activation=tanh batch_normalize=1"
LAYERS = [
    FLOAT(6) + " pad=0",
    FLOAT(6),
    FLOAT(6) + " share_index=1",
    "[deconvolutional] filters=2 size=2 batch_normalize=1",
    "[convolutional] filters=3",
    DENSE,
    "[gru] output=3 batch_normalize=1",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(run, tool, layers, new_cfg=lambda text: text):
    """The network before, and after."""
    before = make_binary_network(Path(), *layers)
    before.save_weights("in.weights")
    result = run(f"{tool} made.cfg in.weights out.weights")
    assert result.code == 0, result.err
    after = network_from(Path(), new_cfg(Path("made.cfg").read_text())).eval()
    after.load_weights("out.weights")
    return before, after


def assert_alike(before, x, after, matching):
    for want, got in zip(before.layer_outputs(x), after.layer_outputs(matching), strict=True):
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layers", [LAYERS, [FLOAT(6), XNOR(5)]])
@pytest.mark.parametrize(
    ("tool", "new_cfg"),
    [
        ("denormalize", lambda text: text.replace("batch_normalize=1\n", "")),
        ("reset", lambda text: text),
        (
            "normalize",
            lambda text: text.replace("l]\nfilters=3", "l]\nbatch_normalize=1\nfilters=3"),
        ),
    ],
)
def test_batch_norm_tools_keep_the_outputs(run, tool, new_cfg, layers):
    before, after = convert(run, tool, layers, new_cfg)
    assert_alike(before, x := torch.rand(2, 3, 12, 20), after, x)
    if tool == "reset":
        assert (after.layers[0].norm.scale == 1).all() and not after.layers[0].norm.mean.any()


def test_rgbgr(run):
    before, after = convert(run, "rgbgr", LAYERS)
    assert_alike(before, x := torch.rand(2, 3, 12, 20), after, x.flip(1))


@pytest.mark.parametrize("first", ["", "batch_normalize=0", "binary=1"])
def test_rescale(run, first):
    before, after = convert(run, "rescale", [f"{LAYERS[0]} {first}", *LAYERS[1:]])
    assert_alike(before, 2 * (x := torch.rand(2, 3, 12, 20)) - 1, after, x)


@pytest.mark.parametrize("first", ["[maxpool] size=3", "[upsample]", "[local_avgpool] size=3"])
def test_rescale_reaches_past_pooling(run, first):
    before, after = convert(run, "rescale", [first, "[convolutional] filters=3 size=3"])
    torch.testing.assert_close(before(2 * (x := torch.rand(2, 3, 12, 20)) - 1), after(x))


def test_rgbgr_reaches_past_an_activation(run):
    before, after = convert(run, "rgbgr", ["[activation] activation=tanh", FLOAT(3)])
    torch.testing.assert_close(before(x := torch.rand(2, 3, 12, 20)), after(x.flip(1)))


def test_average(run):
    for number in range(3):
        net = make_binary_network(Path(), *LAYERS)
        net.seen = 7 + number
        net.save_weights(f"{number}.weights")
    assert run("average made.cfg mean.weights 0.weights 1.weights 2.weights").code == 0
    mean, *each = (read_weights(f"{name}.weights")[0] for name in ("mean", 0, 1, 2))
    assert mean.values == pytest.approx(sum(one.values for one in each) / 3, abs=1e-6)
    assert mean.seen == 7
    assert "would be lost" in run("average made.cfg 0.weights 1.weights 2.weights").err


@pytest.mark.parametrize(
    ("line", "layers", "cause"),
    [
        ("rgbgr made.cfg in out", [DENSE], "must convolve three channels"),
        ("rgbgr made.cfg in out", ["[batchnorm]", FLOAT(3)], "must convolve three channels"),
        ("rgbgr made.cfg in out", ["[empty]", FLOAT(3), "[shortcut] from=0"], "would change"),
        ("rescale made.cfg in out", [XNOR(4)], "cannot be rescaled"),
        ("rescale made.cfg in out", ["[activation] activation=relu", FLOAT(3)], "alters the image"),
        ("rescale made.cfg in out", ["[upsample] scale=2", FLOAT(3)], "alters the image"),
        ("rescale made.cfg in out", ["[l2norm]", FLOAT(3)], "alters the image"),
        ("rescale made.cfg in out", ["[maxpool] antialiasing=1", FLOAT(3)], "alters the image"),
        ("rgbgr made.cfg in out", ["[lrn] size=2", FLOAT(3)], "alters the image"),
        ("reset made.cfg in in", [DENSE], "would be lost"),
    ],
)
def test_refusals(run, line, layers, cause):
    make_binary_network(Path(), *layers).save_weights("in")
    assert cause in run(line).err and not Path("out").exists()


def test_ops_and_visualize(run):
    make_binary_network(Path(), FLOAT(6), FLOAT(2), DENSE)
    count = 2 * 12 * 20 * (6 * 27 + 2 * 54 + 4 * 2)
    assert run("ops made.cfg").out.splitlines()[0] == f"Floating Point Operations: {count}"
    assert "layers 0, 1\n" in run("visualize made.cfg").out
    assert Image.open("filters_made.png").height == 2 * 35 + 2
