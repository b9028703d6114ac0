"""The table from a cfg section's name to its layer class."""

from dusknet.model.layers.activation import ActivationLayer
from dusknet.model.layers.avgpool import AvgPool
from dusknet.model.layers.base import Layer
from dusknet.model.layers.batchnorm import BatchNorm
from dusknet.model.layers.connected import Connected
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.cost import Cost
from dusknet.model.layers.crop import Crop
from dusknet.model.layers.deconvolutional import Deconvolutional
from dusknet.model.layers.detection import Detection
from dusknet.model.layers.dropout import Dropout
from dusknet.model.layers.empty import Contrastive, Empty
from dusknet.model.layers.gaussian_yolo import GaussianYolo
from dusknet.model.layers.implicit import Implicit
from dusknet.model.layers.l2norm import L2Norm
from dusknet.model.layers.local import Local
from dusknet.model.layers.local_avgpool import LocalAvgPool
from dusknet.model.layers.logistic import Logistic
from dusknet.model.layers.maxpool import MaxPool
from dusknet.model.layers.normalization import ResponseNorm
from dusknet.model.layers.recurrent.gru import Gru
from dusknet.model.layers.recurrent.lstm import ConvLstm, Lstm
from dusknet.model.layers.recurrent.rnn import Crnn, Rnn
from dusknet.model.layers.region import Region
from dusknet.model.layers.reorg import Reorg
from dusknet.model.layers.reorg3d import Reorg3d
from dusknet.model.layers.route import Route
from dusknet.model.layers.sam import Sam
from dusknet.model.layers.scale_channels import ScaleChannels
from dusknet.model.layers.shortcut import Shortcut
from dusknet.model.layers.softmax import Softmax
from dusknet.model.layers.upsample import Upsample
from dusknet.model.layers.yolo import Yolo

LAYERS: dict[str, type[Layer]] = {
    "activation": ActivationLayer,
    "avg": AvgPool,
    "avgpool": AvgPool,
    "batchnorm": BatchNorm,
    "conn": Connected,
    "connected": Connected,
    "contrastive": Contrastive,
    "conv": Convolutional,
    "convolutional": Convolutional,
    "conv_lstm": ConvLstm,
    "cost": Cost,
    "crnn": Crnn,
    "crop": Crop,
    "deconv": Deconvolutional,
    "deconvolutional": Deconvolutional,
    "detection": Detection,
    "dropout": Dropout,
    "empty": Empty,
    "silence": Empty,
    "Gaussian_yolo": GaussianYolo,
    "gru": Gru,
    "implicit": Implicit,
    "l2norm": L2Norm,
    "local": Local,
    "local_avg": LocalAvgPool,
    "local_avgpool": LocalAvgPool,
    "logistic": Logistic,
    "lrn": ResponseNorm,
    "normalization": ResponseNorm,
    "lstm": Lstm,
    "max": MaxPool,
    "maxpool": MaxPool,
    "region": Region,
    "reorg": Reorg,
    "reorg3d": Reorg3d,
    "rnn": Rnn,
    "route": Route,
    "sam": Sam,
    "scale_channels": ScaleChannels,
    "shortcut": Shortcut,
    "soft": Softmax,
    "softmax": Softmax,
    "upsample": Upsample,
    "yolo": Yolo,
}

# Other forks have these layers, so the "not supported" error must not suggest a misspelling.
OTHER_FORKS_LAYERS = "history", "implicit_add", "implicit_mul", "iseg"
