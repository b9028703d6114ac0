"""Small hand-written backbones give the same features after they are imported as a cfg."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from dusknet.errors import DusknetError
from dusknet.model.network import Network
from dusknet.project.import_backbone import format_section, import_backbone

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)


class Backbone(nn.Module):
    """Uses each kind of layer. The stem has no padding, so the features agree at the border too."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8, eps=0.1), nn.ReLU6())
        self.body_0 = nn.Conv2d(8, 8, 3, 2, 1, bias=False)
        self.norm, self.late_norm = nn.BatchNorm2d(8), nn.BatchNorm2d(16)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False)
        self.gate = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        fine = self.norm(self.body_0(x))
        fine += F.avg_pool2d(x, 2, ceil_mode=True)
        x = F.silu(self.depthwise(F.dropout(fine.relu(), training=False)))
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = F.leaky_relu(self.late_norm(torch.cat([x, fine], 1)), 0.1)
        return [fine, F.max_pool2d(x, 3, 2, ceil_mode=True)]


def test_the_features_are_the_backbones(tmp_path):
    torch.manual_seed(0)
    backbone = Backbone()
    for name, tensor in backbone.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1)
    # The checkpoint names one module as timm's checkpoints do before its extractor renames them.
    checkpoint = {name.replace("body_0", "body.0"): t for name, t in backbone.state_dict().items()}
    save_file(checkpoint, tmp_path / "start.safetensors")
    layers, features = import_backbone(backbone, checkpoint)
    settings = {"width": 96, "height": 64, "channels": 3, "pretrained": "start.safetensors"}
    settings |= {"pretrained_mean": MEAN, "pretrained_std": STD}
    (tmp_path / "a.cfg").write_text(format_section("net", settings) + str(layers))
    net = Network.from_cfg(tmp_path / "a.cfg").eval()
    net.load_start_weights()

    images = torch.rand(2, 3, 64, 96)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    assert list(features) == [8, 16]
    found = net.run_layers(images, list(features.values()))
    torch.testing.assert_close(found, backbone((images - mean) / std), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ([nn.Hardswish()], r"the operation hardswish, in 1 \(Hardswish\)"),
        ([nn.ZeroPad2d((0, 1, 0, 1))], "the operation pad"),
        ([nn.GELU()], r"gelu\('none'\)"),
        ([nn.LeakyReLU(0.2)], r"leaky_relu\(0.2\)"),
        ([nn.Conv2d(4, 4, (1, 3), padding=(0, 1))], "conv2d with a window that is not square"),
        ([nn.AvgPool2d(3, 1, 1)], "counts the padding"),
        ([nn.MaxPool2d(2), nn.SiLU()], "silu anywhere but"),
        ([nn.Conv2d(4, 4, 3)], "does not divide"),
    ],
)
def test_what_darknet_cannot_express_is_refused_by_name(layers, named):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 1), *layers)
    with pytest.raises(DusknetError, match=named):
        import_backbone(backbone, backbone.state_dict())
