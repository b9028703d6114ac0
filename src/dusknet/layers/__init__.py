"""The cfg sections that dusknet knows."""

from dusknet.layers.activation import ActivationLayer
from dusknet.layers.avgpool import AvgPool
from dusknet.layers.base import Layer
from dusknet.layers.batchnorm import BatchNorm
from dusknet.layers.connected import Connected
from dusknet.layers.convolutional import Convolutional
from dusknet.layers.cost import Cost
from dusknet.layers.crop import Crop
from dusknet.layers.deconvolutional import Deconvolutional
from dusknet.layers.detection import Detection
from dusknet.layers.dropout import Dropout
from dusknet.layers.empty import Contrastive, Empty
from dusknet.layers.gaussian_yolo import GaussianYolo
from dusknet.layers.implicit import Implicit
from dusknet.layers.l2norm import L2Norm
from dusknet.layers.local import Local
from dusknet.layers.local_avgpool import LocalAvgPool
from dusknet.layers.logistic import Logistic
from dusknet.layers.maxpool import MaxPool
from dusknet.layers.normalization import ResponseNorm
from dusknet.layers.recurrent.gru import Gru
from dusknet.layers.recurrent.lstm import ConvLstm, Lstm
from dusknet.layers.recurrent.rnn import Crnn, Rnn
from dusknet.layers.region import Region
from dusknet.layers.reorg import Reorg
from dusknet.layers.reorg3d import Reorg3d
from dusknet.layers.route import Route
from dusknet.layers.sam import Sam
from dusknet.layers.scale_channels import ScaleChannels
from dusknet.layers.shortcut import Shortcut
from dusknet.layers.softmax import Softmax
from dusknet.layers.upsample import Upsample
from dusknet.layers.yolo import Yolo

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

# A name like these is no typing mistake, and a look-alike would compute something else.
OTHER_FORKS_LAYERS = "history", "implicit_add", "implicit_mul", "iseg"
