"""Training-time batch norm fused with its activation.

Forward and backward each take three launches: partial sums over the pixels, the total of those
sums, and an elementwise kernel. The totals are taken in a fixed order, so results repeat exactly.
A convolution's kernel may do the forward pass's first launch in its epilogue, and the backward
pass's last launch as it loads its operands.

Only one large tensor is saved: the convolution's output. Backward recomputes the rest from it.

The summing kernels read the pixels last to first, because the end of their input was just written
and is still in the L2 cache. That order also leaves the start in L2 for the elementwise kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.activations import activate
from dusknet.kernels.triton.rows import (
    Slice,
    choose_tile,
    load_slices,
    load_tile,
    locate_tile,
    store_slices,
    store_tile,
    to_slices,
)

MAX_PARTIAL_SUMS = 512
_SUM_ELEMENTS, _SUM_WARPS, _SUM_STAGES = 2048, 4, 3
_APPLY_ELEMENTS, _APPLY_WARPS = 2048, 4
_TOTAL_COLUMNS = 4
# Prefetched tiles may use this much shared memory. A block has only 99 KB on sm_86, sm_89 and
# sm_120. Turing has even less, but Triton does not prefetch there.
_PREFETCH_BYTES = 96 << 10


@triton.jit
def _load_row(vector: tl.tensor, column: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(vector + column, column < channels, other=0.0).to(tl.float32)[None, :]


@triton.jit
def load_affine(
    statistics: tl.tensor, column: tl.tensor, channels: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the mean, gain and bias. The activation's input is (x - mean) * gain + bias."""
    return (
        _load_row(statistics, column, channels),
        _load_row(statistics + channels, column, channels),
        _load_row(statistics + 2 * channels, column, channels),
    )


@triton.jit
def compute_output(x: tl.tensor, affine: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    mean, gain, bias = affine
    return activate((x - mean) * gain + bias, ACTIVATION)[0]


@triton.jit
def store_partials(
    partials: tl.tensor, first: tl.tensor, second: tl.tensor, column: tl.tensor, channels: int
) -> None:
    """Store a program's two sums for each channel. The grid's second axis divides the pixels."""
    at = partials + tl.program_id(1) * 2 * channels + column
    tl.store(at, first, column < channels)
    tl.store(at + channels, second, column < channels)


@triton.jit
def _total_partials(
    partials: tl.tensor, parts: int, column: tl.tensor, channels: int, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    part = tl.arange(0, PARTS)
    inside = (part < parts)[:, None] & (column < channels)[None, :]
    first = load_tile(partials, 2 * channels, part, column, inside)
    second = load_tile(partials + channels, 2 * channels, part, column, inside)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit(do_not_specialize=["rows"])
def _sum_moments(
    x: tl.tensor,
    partials: tl.tensor,
    rows: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Subtracting the first pixel avoids cancellation in the variance when the mean is large.
    pivot = _load_row(x, column, channels)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for back in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        row = (tiles - 1 - back) * ROWS + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        offset = tl.where(inside, load_tile(x, channels, row, column, inside) - pivot, 0.0)
        first += offset
        second += offset * offset
    store_partials(partials, tl.sum(first, 0), tl.sum(second, 0), column, channels)


@triton.jit(do_not_specialize=["rows", "parts"])
def _finish_moments(
    partials: tl.tensor,
    pivots: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    rows: int,
    parts: int,
    channels: int,
    momentum: float,
    epsilon: float,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < channels
    first, second = _total_partials(partials, parts, column, channels, PARTS)
    offset = first / rows
    mean = offset
    if pivots is not None:
        mean += tl.load(pivots + column, inside).to(tl.float32)
    variance = tl.maximum(second / rows - offset * offset, 0.0)
    inverse_deviation = tl.rsqrt(variance + epsilon)
    at = statistics + column
    tl.store(at, mean, inside)
    tl.store(at + channels, tl.load(scale + column, inside) * inverse_deviation, inside)
    tl.store(at + 2 * channels, tl.load(bias + column, inside), inside)
    tl.store(at + 3 * channels, inverse_deviation, inside)

    unbiased = variance * rows / tl.maximum(rows - 1, 1)
    old_mean = tl.load(running_mean + column, inside)
    old_variance = tl.load(running_variance + column, inside)
    # Skip channels that overflowed. Their running mean and variance would stay non-finite for ever.
    keep = inside & (second < float("inf"))
    tl.store(running_mean + column, old_mean + momentum * (mean - old_mean), keep)
    tl.store(running_variance + column, old_variance + momentum * (unbiased - old_variance), keep)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x: tl.tensor,
    residuals: tl.tuple,
    outputs: tl.tuple,
    statistics: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    SUM_ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    affine = load_affine(statistics, column, channels)
    value = compute_output(load_tile(x, channels, row, column, inside), affine, ACTIVATION)
    if residuals is not None:
        value, _ = activate(value + load_slices(residuals, row, column, inside), SUM_ACTIVATION)
    store_slices(outputs, row, column, inside, value)


@triton.jit(do_not_specialize=["rows"])
def _sum_gradients(
    x: tl.tensor,
    dys: tl.tuple,
    rectified: tl.tuple,
    merged: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mean, gain, bias = load_affine(statistics, column, channels)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for back in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        row = (tiles - 1 - back) * ROWS + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        centred = load_tile(x, channels, row, column, inside) - mean
        _, slope = activate(centred * gain + bias, ACTIVATION)
        dy = load_slices(dys, row, column, inside)
        if rectified is not None:
            dy = tl.where(load_slices(rectified, row, column, inside) > 0, dy, 0.0)
        if merged is not None:
            store_tile(merged, channels, row, column, inside, dy)
        dz = dy * slope
        first += dz
        second += dz * centred
    store_partials(partials, tl.sum(first, 0), tl.sum(second, 0), column, channels)


@triton.jit(do_not_specialize=["rows", "parts"])
def _finish_gradients(
    partials: tl.tensor,
    statistics: tl.tensor,
    totals: tl.tensor,
    rows: int,
    parts: int,
    channels: int,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the bias and scale gradients, and the two terms that `_input_gradient` subtracts."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < channels
    gain_per_row = tl.load(statistics + channels + column, inside) / rows
    inverse_deviation = tl.load(statistics + 3 * channels + column, inside)
    dbias, second = _total_partials(partials, parts, column, channels, PARTS)
    dscale = second * inverse_deviation
    tl.store(totals + column, dbias, inside)
    tl.store(totals + channels + column, dscale, inside)
    tl.store(totals + 2 * channels + column, gain_per_row * dbias, inside)
    tl.store(totals + 3 * channels + column, gain_per_row * dscale * inverse_deviation, inside)


@triton.jit
def load_gradient_terms(
    statistics: tl.tensor, totals: tl.tensor, column: tl.tensor, channels: int
) -> tl.tuple:
    """Load the constants of each channel that `compute_input_gradient` takes."""
    mean, gain, bias = load_affine(statistics, column, channels)
    through_mean = _load_row(totals + 2 * channels, column, channels)
    through_variance = _load_row(totals + 3 * channels, column, channels)
    return mean, gain, bias, through_mean, through_variance


@triton.jit
def compute_input_gradient(
    x: tl.tensor, dy: tl.tensor, terms: tl.tuple, ACTIVATION: tl.constexpr
) -> tl.tensor:
    mean, gain, bias, through_mean, through_variance = terms
    centred = x - mean
    _, slope = activate(centred * gain + bias, ACTIVATION)
    return gain * dy * slope - (through_mean + centred * through_variance)


@triton.jit(do_not_specialize=["rows"])
def _input_gradient(
    x: tl.tensor,
    dys: tl.tuple,
    statistics: tl.tensor,
    totals: tl.tensor,
    dx: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    terms = load_gradient_terms(statistics, totals, column, channels)
    tile, dy = load_tile(x, channels, row, column, inside), load_slices(dys, row, column, inside)
    gradient = compute_input_gradient(tile, dy, terms, ACTIVATION)
    store_tile(dx, channels, row, column, inside, gradient)


class _Tiling:
    def __init__(self, x: Tensor, other_inputs: int = 0) -> None:
        channels = x.shape[1]
        self.rows = rows = x.numel() // channels
        height, width = choose_tile(channels, _SUM_ELEMENTS)
        across = triton.cdiv(channels, width)
        self.parts = min(triton.cdiv(rows, height), triton.cdiv(MAX_PARTIAL_SUMS, across))
        self.sum_grid = across, self.parts
        # Each pipeline stage after the first holds one tile of every input in shared memory.
        stage_bytes = _SUM_ELEMENTS * x.element_size() * (1 + other_inputs)
        self.sum_tile = {
            "ROWS": height,
            "COLUMNS": width,
            "STAGES": min(_SUM_STAGES, 1 + _PREFETCH_BYTES // stage_bytes),
            "num_warps": _SUM_WARPS,
        }

        height, width = choose_tile(channels, _APPLY_ELEMENTS)
        self.apply_grid = (triton.cdiv(rows, height) * across,)
        self.apply_tile = {"ROWS": height, "COLUMNS": width, "num_warps": _APPLY_WARPS}


class Moments(NamedTuple):
    """Partial sums over the pixels of each channel's values, and of their squares."""

    partials: Tensor  # The shape is (parts, 2, channels).
    pixels: int
    pivots: Tensor | None = None  # Its first pixel, if given, was subtracted from the values.


class Normalized(NamedTuple):
    """Batch norm's output, as the values that a kernel computes it from."""

    x: Tensor
    statistics: Tensor
    activation: str

    def materialize(self) -> Tensor:
        y = torch.empty_like(self.x)
        normalize(*self, None, [(0, y)])
        return y


class NormGradient(NamedTuple):
    """The gradient of batch norm's input `x`, as the values that a kernel computes it from."""

    x: Tensor
    dys: Sequence[tuple[int, Tensor]]  # The gradients of the outputs, each with its first channel.
    statistics: Tensor
    totals: Tensor
    activation: str

    @property
    def dbias(self) -> Tensor:
        return self.totals[0]

    @property
    def dscale(self) -> Tensor:
        return self.totals[1]

    @property
    def arguments(self) -> tuple[Tensor, tuple[Slice, ...], Tensor, Tensor]:
        return self.x, to_slices(self.dys), self.statistics, self.totals

    def materialize(self) -> Tensor:
        t, dx = _Tiling(self.x), torch.empty_like(self.x)
        launch(
            _input_gradient, t.apply_grid,
            *self.arguments, dx, t.rows, dx.shape[1], self.activation, **t.apply_tile,  # type: ignore[arg-type]
        )  # fmt: skip
        return dx


def sum_moments(x: Tensor) -> Moments:
    t, channels = _Tiling(x), x.shape[1]
    partials = x.new_empty((t.parts, 2, channels), dtype=torch.float32)
    launch(_sum_moments, t.sum_grid, x, partials, t.rows, channels, **t.sum_tile)
    return Moments(partials, t.rows, x)


def finish_statistics(
    moments: Moments,
    scale: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    momentum: float,
    epsilon: float,
) -> Tensor:
    """Return the batch's (mean, gain, bias, 1 / std), and update the running statistics."""
    (partials, pixels, pivots), channels = moments, len(scale)
    statistics = partials.new_empty((4, channels))
    launch(
        _finish_moments, (triton.cdiv(channels, _TOTAL_COLUMNS),),
        partials, pivots, statistics, scale, bias, *running, pixels, len(partials), channels,
        momentum, epsilon, MAX_PARTIAL_SUMS, _TOTAL_COLUMNS,
    )  # fmt: skip
    return statistics


def normalize(
    x: Tensor,
    statistics: Tensor,
    activation: str,
    residual: Tensor | None,
    outputs: Sequence[tuple[int, Tensor]],
    sum_activation: str = "linear",
) -> None:
    t = _Tiling(x)
    residuals = None if residual is None else to_slices([(0, residual)])
    launch(
        _normalize, t.apply_grid,
        x, residuals, to_slices(outputs), statistics, t.rows, x.shape[1], activation,
        sum_activation, **t.apply_tile,
    )  # fmt: skip


def sum_gradients(
    x: Tensor,
    dys: Sequence[tuple[int, Tensor]],
    statistics: Tensor,
    activation: str,
    merge: bool = False,
    rectified: Tensor | None = None,
) -> NormGradient:
    """Run the part of the backward pass that sums over the pixels.

    With `merge`, the result has a single `dy`, which is the sum of `dys`. If a ReLU followed the
    batch norm, `rectified` is its output, and the result's single `dy` is its input's gradient.
    """
    t, channels = _Tiling(x, len(dys) + (rectified is not None)), x.shape[1]
    is_whole = len(dys) == 1 and dys[0][1].shape == x.shape
    merged = torch.empty_like(x) if rectified is not None or (merge and not is_whole) else None
    relu_output = None if rectified is None else to_slices([(0, rectified)])
    totals, partials = torch.empty_like(statistics), statistics.new_empty((t.parts, 2, channels))
    launch(
        _sum_gradients, t.sum_grid,
        x, to_slices(dys), relu_output, merged, partials, statistics, t.rows, channels, activation,
        **t.sum_tile,
    )  # fmt: skip
    launch(
        _finish_gradients, (triton.cdiv(channels, _TOTAL_COLUMNS),),
        partials, statistics, totals, t.rows, t.parts, channels, MAX_PARTIAL_SUMS, _TOTAL_COLUMNS,
    )  # fmt: skip
    return NormGradient(x, dys if merged is None else [(0, merged)], statistics, totals, activation)
