"""Gradients of the layers that have no recorded training run, checked by finite differences."""

import pytest
import torch
from support.projects import cfg_text, network_from
from torch.func import functional_call

NET = "[net] width=4 height=4 channels=4 batch=3 time_steps=2"
CONV = "[convolutional] filters=4 activation=tanh"
SHORTCUT = f"{CONV} | {CONV} | [shortcut] from=0"
CASES = [
    "[activation] activation=gelu",
    "[convolutional] filters=2 size=3 stride=2 pad=1 antialiasing=1 activation=gelu",
    f"{CONV} | {CONV} share_index=0",
    "[maxpool] size=2 stride=2 antialiasing=1",
    "[connected] output=3 batch_normalize=1 activation=tanh",
    "[crop] crop_width=3 crop_height=2 flip=1 angle=20 saturation=2 exposure=2 shift=0.2",
    "[normalization] size=2 alpha=0.5",
    "[l2norm]",
    "[local_avgpool] size=3 stride=2",
    "[local] filters=2 size=2 pad=1 stride=2 activation=tanh",
    "[reorg3d] stride=2",
    "[reorg3d] stride=2 reverse=1",
    f"{CONV} | [implicit] filters=4 | [scale_channels] from=0",
    f"{SHORTCUT} weights_type=per_feature weights_normalization=relu",
    f"{SHORTCUT} weights_type=per_channel weights_normalization=softmax",
    "[softmax] groups=2 temperature=2",
    "[connected] output=5 activation=linear | [softmax] tree=a.tree",
    "[rnn] output=2 hidden=3 shortcut=1 batch_normalize=1 activation=tanh",
    "[gru] output=2 tanh=1 batch_normalize=1",
    "[lstm] output=2",
    "[crnn] output=2 hidden=2 pad=1 activation=tanh",
    "[conv_lstm] output=2 groups=2 pad=1 peephole=1 batch_normalize=1",
]


@pytest.mark.parametrize("layers", CASES)
def test_gradients(tmp_path, layers):
    (tmp_path / "a.tree").write_text("a -1\nb -1\nc 0\nd 0\ne 0\n")
    net = network_from(tmp_path, cfg_text(NET, *layers.split("|"))).double()
    parameters = {name: p + torch.rand_like(p) / 9 for name, p in net.named_parameters()}

    def forward(x, *values):
        torch.manual_seed(1)  # [crop] must draw the same random numbers in every call.
        return functional_call(net, dict(zip(parameters, values, strict=True)), x)[0]

    x = torch.rand(6, 4, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(forward, (x, *parameters.values()), fast_mode=True)
