"""Inferring from a cfg and its weights which fork of Darknet wrote them."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from support.projects import cfg_text, network_from
from support.recordings import Case, error

from dusknet import Network
from dusknet.formats.weights import Weights, write_weights


@pytest.mark.parametrize(
    ("name", "dialect"),
    [("gru_pjreddie_tanh_bn", None), ("lstm_alexeyab", None), ("gru_alexeyab", "pjreddie")],
)
def test_the_cfg_or_the_header_tells_the_gates_order(recordings, caplog, name, dialect):
    case = Case(recordings / "layers" / name)
    net = Network.from_cfg(case.folder / "net.cfg", dialect).eval()
    net.load_weights(case.folder / "net.weights")
    want = case.arrays[f"output_{len(net.layers) - 1}"]
    assert error(net(case.arrays["input"])[0], want) <= case.tolerance
    assert len(caplog.messages) == bool(dialect)


def test_an_assumed_gate_order_is_warned_of_once(recordings, caplog):
    folder = recordings / "layers/lstm_pjreddie"
    for _ in range(2):
        Network.from_cfg(folder / "net.cfg").load_weights(folder / "net.weights")
    (message,) = caplog.messages
    assert "net.weights" in message and "-dialect pjreddie" in message


@pytest.mark.parametrize("dialect", [None, "pjreddie"])
def test_what_either_dialect_saves_it_loads(tmp_path, caplog, dialect):
    cfg = cfg_text("[net] inputs=3", "[lstm] output=2", "[gru] output=2")
    saved, loaded = (network_from(tmp_path, cfg, dialect=dialect) for _ in range(2))
    saved.save_weights(tmp_path / "a.weights")
    loaded.load_weights(tmp_path / "a.weights")
    assert all(map(torch.equal, saved.parameters(), loaded.parameters())) and not caplog.messages


def test_a_guessed_gate_order_keeps_the_ambiguous_header(recordings, run, tmp_path):
    cfg, weights = (
        recordings / "layers/lstm_pjreddie" / f"net.{end}" for end in ("cfg", "weights")
    )
    assert run("average", cfg, tmp_path / "mean", weights, weights).code == 0
    assert (tmp_path / "mean").read_bytes() == weights.read_bytes()


def test_a_batchnorm_without_bias_is_inferred_from_the_file_size(tmp_path):
    net = network_from(tmp_path, cfg_text("[net] inputs=1", "[batchnorm]")).eval()
    scale_mean_variance = np.array([6, 1, 4], np.float32)
    write_weights(tmp_path / "a", Weights(scale_mean_variance, 0, from_alexeyab=False))
    net.load_weights(tmp_path / "a")
    assert net(torch.full((1, 1, 1, 1), 2.0))[0].item() == pytest.approx(3, abs=1e-4)


def test_a_copied_network_saves_its_gates_in_the_same_order(tmp_path):
    text = cfg_text("[net] inputs=4", "[lstm] output=3")
    net = network_from(tmp_path, text, dialect="pjreddie")
    for name, each in ("original", net), ("copy", deepcopy(net)):
        each.save_weights(tmp_path / name)
    assert (tmp_path / "original").read_bytes() == (tmp_path / "copy").read_bytes()
