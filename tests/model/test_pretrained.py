"""The pretrained start that a cfg names: when it is loaded, and what is said when it cannot be."""

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError
from dusknet.model.network import Network
from dusknet.project.check.network import check_network
from dusknet.project.template import adapt_template, load_template
from dusknet.tasks.base import TrainOptions, open_session

COMMIT = "0123456789" * 4
CFG = f"""[net]
pretrained=owner/name@{COMMIT}
pretrained_mean=0.5
pretrained_std=0.25
batch=2
width=4
height=4
channels=3
[convolutional]
filters=2
activation=linear
pretrained=stem
"""


@pytest.fixture
def cfg(tmp_path):
    save_file({"stem.weight": torch.ones(2, 3, 1, 1)}, tmp_path / "model.safetensors")
    (tmp_path / "a.cfg").write_text(CFG)
    return tmp_path / "a.cfg"


@pytest.fixture(autouse=True)
def downloads(monkeypatch, tmp_path):
    """Stand in for a hub that has only owner/name, and record what it is asked for."""
    asked = []

    def download(repository, filename, revision):
        asked.append((repository, revision))
        if repository != "owner/name":
            raise ConnectionError
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def start_training(cfg, weights=None):
    with open_session(TrainOptions(device="cpu", seed=0)) as session:
        return session.load_network(cfg, weights)


@pytest.mark.parametrize("channels", [3, 1])
def test_training_with_no_weights_starts_from_the_pinned_checkpoint(cfg, downloads, channels):
    cfg.write_text(CFG.replace("channels=3", f"channels={channels}"))
    (output,) = start_training(cfg)(torch.ones(1, channels, 4, 4))
    assert output.unique().tolist() == [3 * (1 - 0.5) / 0.25]
    assert downloads == [("owner/name", COMMIT)]


def test_nothing_is_downloaded_if_there_are_weights(cfg, downloads, tmp_path):
    saved = Network.from_cfg(cfg)
    saved.save_weights(tmp_path / "a.weights")
    assert torch.equal(
        start_training(cfg, tmp_path / "a.weights").layers[0].weight, saved.layers[0].weight
    )
    assert not downloads


def test_the_backbone_fills_the_layers_that_partial_weights_leave_out(cfg, tmp_path):
    first = Network.from_cfg(cfg)
    first.save_weights(tmp_path / "first.weights")
    save_file({"next.weight": torch.full((2, 2, 1, 1), 7.0)}, tmp_path / "model.safetensors")
    cfg.write_text(CFG + "[convolutional]\nfilters=2\nactivation=linear\npretrained=next\n")
    layers = start_training(cfg, tmp_path / "first.weights").layers
    assert torch.equal(layers[0].weight, first.layers[0].weight)
    assert layers[1].weight.unique().tolist() == [7]


def test_check_reports_a_missing_local_checkpoint(cfg):
    cfg.write_text(CFG.replace(f"owner/name@{COMMIT}", "lost.safetensors"))
    assert "lost.safetensors is neither a file" in str(check_network(str(cfg))["findings"])


def test_an_adapted_cfg_finds_its_local_checkpoint_from_another_folder(cfg, tmp_path):
    cfg.write_text(CFG.replace(f"owner/name@{COMMIT}", "model.safetensors"))
    adapted = adapt_template(load_template(cfg), ["a", "b"], NO_BOXES, seed=0)
    (tmp_path / "other").mkdir()
    (moved := tmp_path / "other/b.cfg").write_text(str(adapted.cfg))
    assert start_training(moved).layers[0].weight.unique().tolist() == [1 / 0.25]


def test_a_failed_download_stops_training_with_advice_that_works(cfg):
    cfg.write_text(CFG.replace("owner/name", "owner/other"))
    with pytest.raises(DusknetError, match=r"a.cfg:2: .*/owner/other/.* as other.safetensors"):
        start_training(cfg)
    cfg.with_name("model.safetensors").rename(cfg.with_name("other.safetensors"))
    assert start_training(cfg).layers[0].weight.unique().tolist() == [4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (COMMIT, "main", ":2: .* neither a file nor"),
        (f"owner/name@{COMMIT}", "a.cfg", "cannot be read as a safetensors file"),
        ("mean=0.5", "mean=0.5,0.5", ":3: pretrained_mean needs one number or 3"),
        ("pretrained=stem", "", ":2: .* no layer has"),
        ("=stem", "=other", ":12: .* no tensor called other.weight"),
        ("=stem", "=stem,norm", ":12: pretrained= takes one name"),
        ("filters=2", "filters=3", r":12: .* shape \(3,\)"),
    ],
)
def test_a_mistake_is_reported_with_its_line(cfg, old, new, message):
    cfg.write_text(CFG.replace(old, new))
    with pytest.raises(DusknetError, match=message):
        start_training(cfg)
