"""[shortcut]: adds earlier layers' outputs to the previous layer's, whose shape the result has."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from dusknet.model.layers.base import BuildContext, Int8Options, Layer, WeightsLayout
from dusknet.ops.activations import Activation, activate, normalize_exponential, normalize_positive
from dusknet.ops.int8 import fake_quantize
from dusknet.ops.primitive import primitive


@dataclass(frozen=True, kw_only=True)
class ShortcutOptions(Int8Options):
    from_: tuple[int, ...]
    activation: Activation = "linear"
    alpha: float = 1.0
    """The factor on the previous layer's output. If shapes differ, it scales only the overlap."""
    beta: float = 1.0
    """The factor on the outputs of the `from` layers."""
    weights_type: Literal["none", "per_feature", "per_layer", "per_channel"] = "none"
    weights_normalization: Literal["none", "relu", "avg_relu", "softmax"] = "none"


class Shortcut(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(ShortcutOptions)
        self.sources += tuple(context.resolve("from", reference) for reference in o.from_)
        columns = context.input.channels if o.weights_type == "per_channel" else 1
        weight = nn.Parameter(torch.ones(len(self.sources), columns))
        self.weight = None if o.weights_type == "none" else weight
        unscaled = self.weight is None and o.alpha == o.beta == 1
        self.adds_one_residual = unscaled and len(o.from_) == 1
        self.is_simple_sum = self.adds_one_residual and o.activation in ("linear", "relu")

    def check_trainable(self, subdivisions: int) -> None:
        self.options.check_trainable(self.section)
        super().check_trainable(subdivisions)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        o = self.options
        # Only the residual is quantised, because an epilogue adds it to sums that are still floats.
        if o.quantization:
            others = tuple(fake_quantize(other, o.quantization) for other in others)
        if self.weight is not None:
            weights = self._normalize(self.weight).to(x.dtype)[:, :, None, None]
            x = x * weights[0]
            others = tuple(
                other[:, : x.shape[1]] * weight[: other.shape[1]]
                for other, weight in zip(others, weights[1:], strict=True)
            )
        for other in others:
            x = _add(x, other, o.alpha, o.beta)
        return activate(x, o.activation)

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        return self.list_decayed()

    def list_decayed(self) -> list[Tensor]:
        return [] if self.weight is None else [self.weight]

    def extra_repr(self) -> str:
        return " ".join(map(str, self.sources[1:]))

    def _normalize(self, weight: Tensor) -> Tensor:
        match self.options.weights_normalization:
            case "none":
                return weight
            case "softmax":
                return normalize_exponential(weight, dim=0)
            case _:
                return normalize_positive(weight, dim=0)


def _add(x: Tensor, other: Tensor, alpha: float, beta: float) -> Tensor:
    if x.shape != other.shape:
        return _add_overlap(x, other, alpha, beta)
    return torch.add(x if alpha == 1 else alpha * x, other, alpha=beta)


@primitive
def _add_overlap(x: Tensor, other: Tensor, alpha: float, beta: float) -> Tensor:
    """Return `x` plus `other` where they overlap. The larger feature map is subsampled to fit."""
    channels, height, width = map(min, x.shape[1:], other.shape[1:])

    def take_overlap(whole: Tensor) -> Tensor:
        step = whole.shape[3] // width
        return whole[:, :channels, : height * step : step, : width * step : step]

    total = x.clone()
    take_overlap(total).copy_(alpha * take_overlap(x) + beta * take_overlap(other))
    return total
