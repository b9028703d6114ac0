"""A network prepared for inference."""

from copy import deepcopy

import torch
from torch import Tensor

from dusknet.devices import computing_on, full_precision
from dusknet.network import Network


class Engine:
    """A private copy of a network with batch norm folded, channels-last, in one precision."""

    def __init__(self, net: Network, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.net = deepcopy(net).eval().to(device)
        for layer in self.net.layers:
            layer.fold()
        # Parameters only: anchors and the like keep their precision.
        for parameter in self.net.requires_grad_(False).parameters():
            layout = torch.channels_last if parameter.dim() == 4 else torch.preserve_format
            parameter.data = parameter.to(dtype, memory_format=layout)

    def __call__(self, x: Tensor) -> list[Tensor]:
        self.net.check_input(x)
        x = x.to(self.device, self.dtype, memory_format=torch.channels_last)
        with torch.no_grad(), computing_on(self.device):
            return [full_precision(output) for output in self.net(x)]
