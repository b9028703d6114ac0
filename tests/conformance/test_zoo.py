"""Darknet's public cfg files."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support.recordings import error

import dusknet
from dusknet.model.layers.base import WeightsLayout
from dusknet.model.weights_io import count_floats


def entries(having=None):
    if not os.environ.get("DUSKNET_TEST_DATA"):
        return [pytest.param(None, None, id="zoo")]  # The `zoo` fixture skips this case.
    zoo = Path(os.environ["DUSKNET_TEST_DATA"], "conformance/zoo")
    return [
        pytest.param(name, entry, id=name)
        for name, entry in json.loads((zoo / "index.json").read_text()).items()
        if having is None or having in entry
    ]


def test_no_entry_drops_out_unnoticed(zoo):
    assert (len(entries()), len(entries(having="forward"))) == (140, 21)


@pytest.mark.parametrize(("name", "entry"), entries())
def test_shapes_and_file_size(zoo, name, entry, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, *_: self)  # Random weights are slow.
    net = dusknet.Network.from_cfg(name)
    for index, (section, *want) in enumerate(entry["layers"]):
        shape = net.shapes[index]
        assert (list(shape) if len(want) == 3 else [math.prod(shape)]) == want, (index, section)
    assert 20 + 4 * count_floats(net.layers, WeightsLayout())[-1] == entry["weights_bytes"]


@pytest.mark.parametrize(("name", "entry"), entries(having="forward"))
def test_recorded_outputs(zoo_model, name, entry, device):
    forward = entry["forward"]
    if "sign_margin" in forward and device.type != "cpu":
        pytest.skip("one flipped sign changes the whole output, so only the CPU can match")
    cfg, weights, x = zoo_model(name)
    with np.load(forward["outputs"]) as arrays:
        wanted = {int(key[7:]): arrays[key] for key in arrays if key.startswith("output_")}

    net = dusknet.Network.from_cfg(cfg).eval()
    if device.type == "cpu":
        net.load_weights(weights)
        with torch.no_grad():
            outputs = net.layer_outputs(x)
        assert max(error(outputs[i], want) for i, want in wanted.items()) <= forward["tolerance"]
    tuned = dusknet.load(cfg, weights, device=device, precision="fp32")(x)
    for got, index in zip(tuned, net.heads or [max(wanted)], strict=True):
        assert error(got, wanted[index]) <= forward["tolerance"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["yolov4", "yolov7-tiny", "yolov3", "enet-coco", "darknet19"])
def test_half_precision_is_as_close_as_pytorchs(zoo_model, monkeypatch, name):
    cfg, weights, x = zoo_model(f"alexeyab/{name}.cfg")
    exact, tuned = (dusknet.load(cfg, weights, precision=each)(x) for each in ("fp32", "fp16"))
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    pytorch = dusknet.load(cfg, weights)(x)
    ours, theirs = (max(map(error, outputs, exact)) for outputs in (tuned, pytorch))
    assert ours < 2 * theirs + 1e-3
