"""Chains of layers that are longer than Python's recursion limit."""

import pytest
import torch
from support.projects import cfg_text
from support.recordings import error

import dusknet

DEPTH = 1100
CONVOLUTION = "[convolutional] filters=32 size=3 pad=1 activation=leaky"
POOLS = ["[maxpool] size=1 stride=1"] * DEPTH
CHAINS = {
    "pools": [*POOLS, CONVOLUTION],
    "pools before xnor": [*POOLS, CONVOLUTION + " xnor=1"],
    "nested routes": [*["[route] layers=-1,0"] * DEPTH, "[maxpool] size=1", CONVOLUTION],
    "slices": ["[route] layers=-1,0", "[route] layers=-1 groups=2"] * (DEPTH // 2) + [CONVOLUTION],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_compiles(tmp_path, name):
    cfg, weights = tmp_path / "deep.cfg", tmp_path / "deep.weights"
    first = CONVOLUTION + (" filters=1" if name == "nested routes" else "")
    cfg.write_text(cfg_text("[net] width=4 height=4 channels=3", first, *CHAINS[name]))
    net, x = dusknet.Network.from_cfg(cfg).eval(), torch.rand(1, 3, 4, 4)
    net.save_weights(weights)
    model = dusknet.load(cfg, weights, device="cpu")
    for _ in range(2):  # The second run merges the steps.
        assert error(model(x)[0], net(x)[0]) < 1e-4
