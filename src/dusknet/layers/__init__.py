"""The cfg sections that dusknet knows."""

from dusknet.layers.avgpool import AvgPool
from dusknet.layers.base import Layer
from dusknet.layers.connected import Connected
from dusknet.layers.convolutional import Convolutional
from dusknet.layers.cost import Cost
from dusknet.layers.dropout import Dropout
from dusknet.layers.maxpool import MaxPool
from dusknet.layers.region import Region
from dusknet.layers.reorg import Reorg
from dusknet.layers.route import Route
from dusknet.layers.sam import Sam
from dusknet.layers.scale_channels import ScaleChannels
from dusknet.layers.shortcut import Shortcut
from dusknet.layers.softmax import Softmax
from dusknet.layers.upsample import Upsample
from dusknet.layers.yolo import Yolo

LAYERS: dict[str, type[Layer]] = {
    "avg": AvgPool,
    "avgpool": AvgPool,
    "conn": Connected,
    "connected": Connected,
    "conv": Convolutional,
    "convolutional": Convolutional,
    "cost": Cost,
    "dropout": Dropout,
    "max": MaxPool,
    "maxpool": MaxPool,
    "region": Region,
    "reorg": Reorg,
    "route": Route,
    "sam": Sam,
    "scale_channels": ScaleChannels,
    "shortcut": Shortcut,
    "soft": Softmax,
    "softmax": Softmax,
    "upsample": Upsample,
    "yolo": Yolo,
}

# A name like these is no typing mistake, and a look-alike would compute something else.
DARKNETS_OTHER_LAYERS = (
    "activation", "batchnorm", "contrastive", "conv_lstm", "crnn", "crop", "deconv",
    "deconvolutional", "detection", "empty", "Gaussian_yolo", "gru", "history", "implicit",
    "implicit_add", "implicit_mul", "iseg", "l2norm", "local", "local_avg", "local_avgpool",
    "logistic", "lrn", "lstm", "normalization", "reorg3d", "rnn", "silence",
)  # fmt: skip
