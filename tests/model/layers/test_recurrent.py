import pytest
import torch
from support.projects import TINY_CFG, cfg_text, network_from

import dusknet
from dusknet import DusknetError
from dusknet.model.layers.base import WeightsLayout

NET = "[net] width=3 height=3 channels=4 time_steps=4"
CELLS = ["[rnn] output=2", "[gru] output=2", "[lstm] output=2", "[conv_lstm] output=2 pad=1"]


@pytest.mark.parametrize("cell", CELLS)
def test_a_stateful_layer_continues_from_the_last_call(tmp_path, cell):
    net, x = network_from(tmp_path, cfg_text(NET, cell)).eval(), torch.rand(8, 4, 3, 3)
    (whole,) = net(x)
    net.set_time_steps(2, stateful=True)
    torch.testing.assert_close(torch.cat([net(half)[0] for half in x.chunk(2)]), whole)

    net.layers[0].reset_state(torch.tensor([True, False]))
    (again,) = net(x[:4])
    assert torch.allclose(again[::2], whole[:4:2]) and not torch.allclose(again[1], whole[1])


def test_a_batch_must_hold_whole_sequences(tmp_path):
    with pytest.raises(DusknetError, match=r"made.cfg:6: needs a multiple of time_steps=4"):
        network_from(tmp_path, cfg_text(NET, CELLS[0]))(torch.rand(3, 4, 3, 3))


def test_each_group_of_a_grouped_cell_reads_its_own_weights(tmp_path):
    cell = "[conv_lstm] size=1 peephole=1 output={} groups={}".format
    whole, x = network_from(tmp_path, cfg_text(NET, cell(4, 2))), torch.rand(4, 4, 3, 3)
    half = network_from(tmp_path, cfg_text(f"{NET} channels=2", cell(2, 1)))
    layout = WeightsLayout()
    for ours, both in zip(*(n.layers[0].list_stored(layout) for n in (half, whole)), strict=True):
        ours.data.copy_(both.reshape(2, -1)[1].view(ours.shape))
    torch.testing.assert_close(half(x[:, 2:])[0], whole(x)[0][:, 2:])


def test_a_recurrent_detector_takes_still_images(project, run):
    cfg = TINY_CFG.replace("[maxpool]", "[crnn]\noutput=8\npad=1\n[maxpool]")
    (project / "net.cfg").write_text(cfg)
    assert run("detector train obj.data net.cfg -map").code == 0
    (project / "net.cfg").write_text(cfg.replace("[net]", "[net]\ntime_steps=2"))
    model = dusknet.load("net.cfg", "backup/net_final.weights", device="cpu")
    alone = model.detect("images/1.png", 0)
    _, second = model.detect(["images/0.png", "images/1.png"], 0)
    assert alone[0].confidence == pytest.approx(second[0].confidence, abs=1e-5)
