"""Measuring a network's activations, and choosing how to round them for the least squared error."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine
from dusknet.kernels.specs import MAX_ACTIVATION, Quantization
from dusknet.model.layers.base import INPUT, Shape
from dusknet.model.network import Network

_VALUES_PER_IMAGE = 1 << 15  # A larger tensor is sampled at random pixels.
# A histogram has a bin for each bfloat16 value, so it needs no range in advance.
_BINS = 1 << 16
_BIN_VALUES = (np.arange(_BINS, dtype=np.uint32) << 16).view(np.float32)
# The ends of the ranges that are tried, as fractions of the lowest and of the highest value.
_CLIP_FRACTIONS = 2 ** -np.linspace(0, 6, 97)


class Statistics:
    """What calibration has seen of one layer's output."""

    def __init__(self, shape: Shape, may_clip: bool) -> None:
        self.may_clip = may_clip
        self._pixels, self._width = shape.height * shape.width, shape.width
        self._sampled = min(self._pixels, max(1, _VALUES_PER_IMAGE // shape.channels))
        self._counts, self._sums = np.zeros(_BINS, np.int64), np.zeros(shape.channels)
        self._images = 0

    def add(self, output: Tensor, rng: np.random.Generator) -> None:
        rows, columns = np.divmod(rng.choice(self._pixels, self._sampled, False), self._width)
        sample = output[0].permute(1, 2, 0).numpy()[rows, columns]
        self._count(torch.from_numpy(sample))
        if not self.may_clip:  # The sample is likely to miss the extremes.
            self._count(torch.stack([output.amin(), output.amax()]))
        self._sums += sample.mean(0)
        self._images += 1

    def _count(self, values: Tensor) -> None:
        np.add.at(self._counts, values.bfloat16().view(torch.uint16).numpy().ravel(), 1)

    @property
    def histogram(self) -> NDArray[np.float64]:
        """The estimated number of the outputs' values in each bin."""
        return self._counts.astype(np.float64) * (self._pixels / self._sampled)

    @property
    def channel_means(self) -> Tensor:
        return torch.from_numpy(self._sums / self._images).float()


def measure_outputs(
    net: Network, target: Target, statistics: Mapping[int, Statistics], inputs: Iterable[Tensor]
) -> None:
    """Run the float network on each input, and add to the statistics of these layers' outputs."""
    engine, rng = Engine(net, target, [*statistics]), np.random.default_rng(0)
    for x in inputs:
        with engine.plan(x.shape) as plan:
            plan.input.copy_(x)
            for each, output in zip(statistics.values(), plan.run(list), strict=True):
                each.add(output, rng)
    for index, each in statistics.items():
        if each.histogram[~np.isfinite(_BIN_VALUES)].any():
            name = "the input" if index == INPUT else f"layer {index}"
            raise DusknetError(f"{name} gives NaN or infinity", net.net_section.path)


def choose_quantization(outputs: Sequence[Statistics]) -> Quantization:
    """Choose one range for these outputs, with the least squared error of rounding and clipping."""
    histogram = np.sum([each.histogram for each in outputs], 0)
    is_rounded = (histogram > 0) & (_BIN_VALUES != 0)  # A zero is always exact.
    values, counts = _BIN_VALUES[is_rounded].astype(np.float64), histogram[is_rounded]
    if not len(values):
        return Quantization(1.0)
    fractions = _CLIP_FRACTIONS if all(each.may_clip for each in outputs) else _CLIP_FRACTIONS[:1]
    lows, highs = min(values.min(), 0) * fractions, max(values.max(), 0) * fractions
    clipped_below = (lows[:, None] - values).clip(0) ** 2 @ counts
    clipped_above = (values - highs[:, None]).clip(0) ** 2 @ counts
    scales = (highs - lows[:, None]) / MAX_ACTIVATION
    # A rounding error is spread evenly over one step, which gives it a variance of a twelfth.
    errors = clipped_below[:, None] + clipped_above + counts.sum() * scales**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    scale = float(f"{scales[low, high]:.4g}")  # The cfg holds it as text.
    return Quantization(scale, min(round(-float(lows[low]) / scale), MAX_ACTIVATION))
