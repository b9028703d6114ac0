"""Options that no recording covers."""

import pytest
import torch
from support.projects import cfg_text, network_from

from dusknet import DusknetError
from dusknet.model.layers.base import MASKED

NET = "[net] width=4 height=4 channels=3"


def build(folder, *sections):
    return network_from(folder, cfg_text(*sections))


def delta(net, x, truth):
    net.loss(x := x.clone().requires_grad_(), truth).backward()
    return -x.grad.flatten(1)


def test_cost_drops_deltas_below_its_threshold(tmp_path):
    net = build(tmp_path, "[net] inputs=2", "[cost] thresh=1")
    got = delta(net, torch.zeros(1, 2, 1, 1), torch.tensor([[0.4, -0.6]]))
    torch.testing.assert_close(got, torch.tensor([[0, -0.6]]))


def test_a_tree_trains_the_sibling_groups_on_the_true_path(tmp_path):
    (tmp_path / "a.tree").write_text("a -1\nb -1\nc 0\nd 0\ne 1\nf 1\n")
    net = build(tmp_path, "[net] inputs=6", "[softmax] tree=a.tree")
    truth = net.layers[0].tree.to_conditional_truth(torch.eye(6)[3:4])
    assert truth.tolist() == [[1, 0, 0, 1, MASKED, MASKED]]
    assert delta(net, torch.zeros(1, 6, 1, 1), truth).tolist() == [[0.5, -0.5, -0.5, 0.5, 0, 0]]


def test_a_training_crop_stays_inside_and_flips_half(tmp_path):
    net = build(tmp_path, NET, "[crop] crop_width=2 crop_height=4 flip=1 noadjust=1")
    (y,) = net(torch.arange(4.0).expand(200, 3, 4, 4))
    rise = y[:, 0, 0, 1] - y[:, 0, 0, 0]
    torch.testing.assert_close(rise.abs(), torch.ones(200))
    assert 70 < (rise > 0).sum() < 130 and y.min() < 0.1 and y.max() > 2.9


def test_reverse_undoes_reorg3d(tmp_path):
    net = build(tmp_path, NET, "[reorg3d] stride=2", "[reorg3d] stride=2 reverse=1")
    assert torch.equal(net(x := torch.rand(2, 3, 4, 4))[0], x)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("[conv_lstm] pad=1 bottleneck=1", "bottleneck=1 is not supported"),
        ("[cost] type=wgan", "type=wgan is not known"),
        ("[history]", r"\[history\] is not supported$"),
        ("[detection] side=2", "needs 100 inputs"),
        ("[crop] crop_width=5", "cannot crop 5 x 1"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, section, cause):
    with pytest.raises(DusknetError, match=rf"made.cfg:\d+: .*{cause}"):
        build(tmp_path, NET, section)
