"""The base classes of all layers, and the context in which a layer is built."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from dusknet import limits
from dusknet.formats.cfg import Section
from dusknet.formats.options import (
    NonNegative,
    NonNegativeFloat,
    Positive,
    PositiveFloat,
    Range,
    Unsupported,
    UnsupportedInTraining,
)
from dusknet.kernels.specs import MAX_ACTIVATION, Quantization
from dusknet.model.dialect import Dialect
from dusknet.ops.batch_norm import EPSILON
from dusknet.ops.resample import antialias

INPUT = -1
"""The layer index that stands for the network's input."""
MASKED = -1234
"""A target with this value adds no loss in [softmax], or in a [cost] with `type=masked`."""


class Shape(NamedTuple):
    channels: int
    height: int = 1
    width: int = 1

    def __str__(self) -> str:
        return f"{self.width} x {self.height} x {self.channels}"


class WeightsLayout(NamedTuple):
    """The ways in which weights files for the same cfg can store their tensors differently."""

    transposed: bool = False
    """Whether [connected] weights are (inputs, outputs), as in files with no version number."""
    pjreddies_gates: bool = False
    batchnorm_bias: bool = True


@dataclass
class WeightBudget:
    left: int = limits.WEIGHTS


@dataclass(frozen=True)
class BuildContext:
    section: Section
    dialect: Dialect
    earlier: Sequence["Layer"]
    shapes: dict[int, Shape]
    time_steps: int
    budget: WeightBudget

    @property
    def previous(self) -> int:
        return len(self.earlier) - 1

    @property
    def input(self) -> Shape:
        return self.shapes[self.previous]

    def with_input(self, shape: Shape) -> Self:
        """Return a copy of this context with a different input shape, for building a sublayer."""
        return replace(self, shapes=self.shapes | {self.previous: shape})

    def create_weights(self, shape: tuple[int, ...], low: float, high: float) -> nn.Parameter:
        """Create uniformly random weights. Raise if the network would then have too many."""
        self.budget.left -= math.prod(shape)
        if self.budget.left < 0:
            cause = f"its {math.prod(shape):,} weights pass a network's limit of {limits.WEIGHTS:,}"
            raise self.section.make_error(f"[{self.section.name}] is too large: {cause}")
        return nn.Parameter(torch.empty(shape).uniform_(low, high))

    def resolve(self, key: str, reference: int) -> int:
        """Return the index of an earlier layer. A negative reference counts back from this one."""
        index = reference + len(self.earlier) if reference < 0 else reference
        if not 0 <= index < len(self.earlier):
            cause = f"{key}={reference} is not an earlier layer; this is layer {len(self.earlier)}"
            raise self.section.make_error(cause, key)
        return index


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    learning_rate: NonNegativeFloat = 1.0
    """The factor by which this layer multiplies the network's learning rate."""
    stopbackward: NonNegative = 0
    """1 freezes this layer and all earlier ones. A larger N freezes them until iteration N."""
    pretrained: tuple[str, ...] = ()
    """The modules in the `pretrained` checkpoint that fill this layer: convolution, batch norm."""
    pretrained_eps: PositiveFloat = EPSILON
    """The epsilon of the pretrained batch norm. Loading adjusts the variance to Darknet's."""
    dontload: Unsupported[bool] = False
    dontloadscales: Unsupported[bool] = False
    numload: Unsupported[int] = 0
    dontsave: UnsupportedInTraining[bool] = False
    onlyforward: UnsupportedInTraining[bool] = False
    dont_update: UnsupportedInTraining[int] = 0
    burnin_update: UnsupportedInTraining[int] = 0
    train_only_bn: UnsupportedInTraining[bool] = False
    clip: UnsupportedInTraining[float] = 0
    truth: UnsupportedInTraining[bool] = False


class Layer(nn.Module):
    """The layer of one cfg section. `forward` takes the outputs of the layers in `sources`."""

    ignored_options: ClassVar[tuple[str, ...]] = ()
    """Darknet options that are accepted without a warning, because they change no result."""
    forks_order_gates_differently: ClassVar[bool] = False

    def __init__(self, context: BuildContext) -> None:
        super().__init__()
        self.section = context.section
        self.common = context.section.read(CommonOptions)
        self.sources: tuple[int, ...] = (context.previous,)

    def check_trainable(self, subdivisions: int) -> None:
        """Raise if Darknet would train this layer in a way that is not implemented."""
        self.section.check_trainable()

    def list_stored(self, layout: WeightsLayout) -> list[Tensor]:
        """Return views of this layer's tensors, in the order and layout of a weights file."""
        return []

    def list_decayed(self) -> list[Tensor]:
        """Return the parameters that SGD's weight decay applies to."""
        return []

    def count_flops(self, output: Shape) -> int:
        """Count the floating-point operations for one image."""
        return 0


class LossContext(NamedTuple):
    input_size: tuple[int, int]
    """The height and width of the network's input."""
    seen: Tensor


class LossLayer(Layer):
    """A layer that compares its input with the truth."""

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        """Return (the negative gradient at `x`, the cost summed over the images)."""
        raise NotImplementedError

    def reshape_truth(self, x: Tensor, truth: Tensor) -> Tensor:
        if truth.numel() != x.numel():
            cause = f"gets {x[0].numel()} values an input, but the truth has {truth[0].numel()}"
            raise self.section.make_error(f"[{self.section.name}] {cause}")
        return truth.reshape(x.shape)


@dataclass(frozen=True, kw_only=True)
class Int8Options:
    int8_scale: NonNegativeFloat = 0
    """If set, quantise the input, or a shortcut's `from`, to bytes. It is for inference only."""
    int8_zero_point: Annotated[int, Range(0, most=MAX_ACTIVATION)] = 0
    """A byte stands for `int8_scale` * (byte - `int8_zero_point`). `dusknet quantize` sets both."""

    @property
    def quantization(self) -> Quantization | None:
        return Quantization(self.int8_scale, self.int8_zero_point) if self.int8_scale else None

    def check_trainable(self, section: Section) -> None:
        if self.int8_scale:
            cause = (
                "an int8 layer cannot be trained. Give the int8 model file to `train -model` or "
                "`new -from`, which remove the int8 options"
            )
            raise section.make_error(cause, "int8_scale")


@dataclass(frozen=True, kw_only=True)
class StridedOptions:
    stride: Positive = 1
    stride_x: Positive | None = None
    stride_y: Positive | None = None
    antialiasing: NonNegative = 0
    """If set, the layer runs with stride 1, and a blur filter then applies the stride."""

    @property
    def window_stride(self) -> tuple[int, int]:
        return (1, 1) if self.antialiasing else self._strides

    def blur(self, y: Tensor) -> Tensor:
        return antialias(y, self.antialiasing, self._strides) if self.antialiasing else y

    @property
    def _strides(self) -> tuple[int, int]:
        return self.stride_y or self.stride, self.stride_x or self.stride
