"""The presets with pretrained backbones, and the names that `new -from` takes."""

import sys

import pytest
import torch

from dusknet.errors import DusknetError
from dusknet.model.network import Network
from dusknet.model.pretrained import download_checkpoint
from dusknet.project.import_backbone import CfgBuilder
from dusknet.project.presets import add_neck_and_heads, open_template


def build(preset):
    with open_template(preset) as cfg:
        return Network.from_cfg(cfg)


@pytest.mark.parametrize(
    ("preset", "features", "width"),
    [("nano", (4, 28, 54), 64), ("small", (15, 23, 31), 128), ("large", (24, 44, 55), 128)],
)
def test_a_preset_is_trainable_and_ends_in_the_generated_neck(preset, features, width, caplog):
    net = build(preset)
    net.check_trainable()
    assert not caplog.records
    assert [net.settings.width // net.shapes[head].width for head in net.heads] == [8, 16, 32]

    cfg = CfgBuilder([("backbone", {})] * (features[-1] + 1))
    add_neck_and_heads(
        cfg, dict(zip((8, 16, 32), features, strict=True)), width, deep=preset != "nano"
    )
    assert net.net_section.path.read_text().endswith(str(cfg).rpartition("[backbone]\n")[2])


def test_nanos_download_fills_every_layer_of_its_backbone():
    net = build("nano")
    try:
        download_checkpoint(*net.settings.pretrained.split("@"))
    except DusknetError as error:
        pytest.skip(str(error))
    net.load_start_weights()
    norms = [layer.norm for layer in net.layers if getattr(layer, "norm", None)]
    is_filled = [bool(torch.any(norm.variance != 1)) for norm in norms]
    assert is_filled == [True] * 45 + [False] * (len(norms) - 45)


def test_a_backbone_needs_three_strides():
    with pytest.raises(DusknetError, match=r"strides \(4, 8\)"):
        add_neck_and_heads(CfgBuilder(), {4: 0, 8: 1}, 64)


def test_a_timm_name_without_timm_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(DusknetError, match=r"timm/resnet18: .*dusknet\[timm\]"):
        build("timm/resnet18")
