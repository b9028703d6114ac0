"""Small binary networks, with negative and zero scales among their weights."""

from support.projects import cfg_text, network_from

NET = "[net] width=20 height=12 channels=3 batch=2 max_batches=4"
FLOAT = "[convolutional] batch_normalize=1 size=3 pad=1 activation=leaky filters={}".format
XNOR = "[convolutional] xnor=1 batch_normalize=1 size=3 pad=1 activation=leaky filters={}".format
POOL = "[maxpool] size=2 stride=2"
LAST = "[convolutional] size=1 filters=5 activation=linear"


def make_binary_network(folder, *sections):
    net = network_from(folder, cfg_text(NET, *sections)).eval().requires_grad_(False)
    for layer in net.layers:
        if norm := getattr(layer, "norm", None):
            norm.scale.normal_()[::7] = 0
            norm.mean.normal_(std=0.1)
            norm.variance.uniform_(0.5, 2)
        # Without a bias, rounding error would decide the sign of a sum that is exactly 0.
        if hasattr(layer, "bias"):
            layer.bias.normal_(std=0.25)
    return net
