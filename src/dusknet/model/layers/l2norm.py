"""[l2norm]: scales each pixel's vector of channels to unit length."""

import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.model.layers.base import Layer


class L2Norm(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(to_full_precision(x), dim=1).to(x.dtype)
