"""Darknet's activation functions, and the activation of a [yolo] head."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.ops.primitive import primitive

Activation = Literal[
    "linear", "leaky", "relu", "logistic", "swish", "mish", "hard_mish", "gelu", "elu", "selu",
    "relu6", "relie", "revleaky", "ramp", "tanh", "loggy", "hardtan", "lhtan", "plse", "stair",
    "normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval",
]  # fmt: skip
SLOPES: dict[Activation, float] = {
    "linear": 1.0, "leaky": 0.1, "revleaky": 0.1, "relie": 0.01, "relu": 0.0,
}  # fmt: skip
"""The slope of each activation that has the form max(x, slope * x)."""
SIGN_KEEPING: tuple[Activation, ...] = (
    "linear", "leaky", "revleaky", "relie", "ramp", "swish", "mish", "elu", "selu", "tanh", "loggy",
    "hardtan", "lhtan",
)  # fmt: skip
"""The activations whose output is negative if and only if their input is negative."""
_SUM_EPSILON = 1e-4


@primitive
def activate(x: Tensor, name: Activation) -> Tensor:
    return _FUNCTIONS[name](x)


@primitive
def activate_head(x: Tensor, mask: Tensor | None, gain: Tensor | None, offset: Tensor) -> Tensor:
    """Apply a sigmoid to the channels in `mask`, then multiply by `gain` and add `offset`.

    `mask`, `gain` and `offset` have the shape (C, 1, 1). If `mask` is None, there is no sigmoid.
    If `gain` is None, neither `gain` nor `offset` is applied.
    """
    y = to_full_precision(x)
    y = y if mask is None else y.sigmoid().where(mask, y)
    return y if gain is None else torch.addcmul(offset, y, gain)


def to_head_coefficients(mask: Tensor | None, gain: Tensor | None, offset: Tensor) -> Tensor:
    """Return the (3, C) tensor [a, b, c] such that `activate_head` is a*sigmoid(x) + b*x + c."""
    selected = torch.zeros_like(offset) if mask is None else mask.to(offset)
    scale = 1 if gain is None else gain
    return torch.stack([scale * selected, scale * (1 - selected), offset]).flatten(1).float()


def normalize_positive(x: Tensor, dim: int = 1) -> Tensor:
    positive = x.relu()
    return positive / (positive.sum(dim, keepdim=True) + _SUM_EPSILON)


def normalize_exponential(x: Tensor, dim: int = 1) -> Tensor:
    """Apply a softmax that subtracts the maximum and then adds an epsilon to the denominator."""
    return normalize_positive((x - x.amax(dim, keepdim=True)).exp(), dim)


def _normalize_raw_exponential(x: Tensor) -> Tensor:
    """Return exp(x) / (sum(exp(x)) + epsilon). Making log(epsilon) a logit avoids overflow."""
    epsilon = torch.full_like(x[:, :1], _SUM_EPSILON).log()
    return torch.cat([x, epsilon], 1).softmax(1)[:, :-1]


def _piecewise_linear(
    x: Tensor, low: float, high: float, inner_slope: float, outer_slope: float
) -> Tensor:
    inner = x.clamp(low, high)
    return inner_slope * inner + outer_slope * (x - inner)


def _stair(x: Tensor) -> Tensor:
    step = (x / 2).floor()
    return step + (x - 2 * step - 1).relu()


_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "relu": F.relu,
    "logistic": torch.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
    "hard_mish": lambda x: x * (x / 2 + 1).clamp(0, 1),
    "gelu": partial(F.gelu, approximate="tanh"),
    "elu": F.elu,
    "selu": lambda x: 1.0507 * F.elu(x, 1.6732),
    "relu6": F.relu6,
    "relie": partial(F.leaky_relu, negative_slope=0.01),
    "revleaky": partial(F.leaky_relu, negative_slope=0.1),
    "ramp": lambda x: x.relu() + 0.1 * x,
    "tanh": torch.tanh,
    "loggy": lambda x: torch.tanh(x / 2),
    "hardtan": F.hardtanh,
    "lhtan": lambda x: _piecewise_linear(x, 0, 1, 1, 0.001),
    "plse": lambda x: _piecewise_linear(x, -4, 4, 0.125, 0.01) + 0.5,
    "stair": _stair,
    "normalize_channels": normalize_positive,
    "normalize_channels_softmax": _normalize_raw_exponential,
    "normalize_channels_softmax_maxval": normalize_exponential,
}
