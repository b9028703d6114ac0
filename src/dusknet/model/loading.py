"""Building a network from its cfg and weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dusknet.errors import StrPath
from dusknet.model.network import Network


def load_network(cfg: StrPath, weights: StrPath | None, dialect: str | None = None) -> Network:
    """With weights, this draws nothing from PyTorch's random generator."""
    with nullcontext() if weights is None else SkipRandomWeights():
        net = Network.from_cfg(cfg, dialect)
    if weights is not None:
        net.load_weights(weights)
    return net


class SkipRandomWeights(TorchFunctionMode):
    """Networks built within this get zeros for weights, and so draw no random numbers.

    It is for networks that are about to be loaded from a file. Unlike restoring the generator
    afterwards, it cannot make another thread's random numbers repeat.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.uniform_:
            return arguments[0].zero_()
        return function(*arguments, **keywords or {})
