"""Building a network from its cfg and weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dusknet.errors import StrPath
from dusknet.model.network import Network


def load_network(
    cfg: StrPath,
    weights: StrPath | None = None,
    dialect: str | None = None,
    *,
    partial: bool = False,
) -> Network:
    """Build the network that a cfg describes, and load its weights if there are any.

    With `partial`, the file may hold only the first layers, and the rest get random weights.
    Loading a file without `partial` leaves PyTorch's random number generator untouched.
    """
    with nullcontext() if weights is None or partial else _SkipRandomWeights():
        net = Network.from_cfg(cfg, dialect)
    if weights is not None:
        net.load_weights(weights, partial=partial)
    return net


class _SkipRandomWeights(TorchFunctionMode):
    """Makes new layers fill their weights with zeros, instead of drawing random numbers.

    Saving and restoring the random generator's state would not work: if another thread drew numbers
    in between, it would draw the same ones again afterwards.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.uniform_:
            return arguments[0].zero_()
        return function(*arguments, **keywords or {})
