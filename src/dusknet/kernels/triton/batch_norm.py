"""Training-time batch norm fused with its activation.

Forward and backward each take three launches: partial sums over the pixels, the total of those
sums, and an elementwise kernel. The totals are taken in a fixed order, so results repeat exactly.
Only one large tensor is saved: the convolution's output. Backward recomputes the rest from it.

The summing kernels read the pixels last to first, because the end of their input was just written
and is still in the L2 cache. That order also leaves the start in L2 for the elementwise kernel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.rows import (
    choose_tile,
    load_slices,
    load_tile,
    locate_tile,
    store_slices,
    store_tile,
    to_slices,
)

_SUM_ELEMENTS, _SUM_WARPS, _SUM_STAGES, _SUMMING_PROGRAMS = 2048, 4, 3, 512
_APPLY_ELEMENTS, _APPLY_WARPS = 2048, 4
_TOTAL_COLUMNS = 4
# Prefetched tiles may use this much shared memory. A block has only 99 KB on sm_86, sm_89 and
# sm_120. Turing has even less, but Triton does not prefetch there.
_PREFETCH_BYTES = 96 << 10
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _activate(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation's value and derivative at `z`. The compiler drops an unused one."""
    if NAME == "leaky":
        slope = tl.where(z > 0, 1.0, 0.1)
        value = z * slope
    elif NAME == "relu":
        slope = tl.where(z > 0, 1.0, 0.0)
        value = z * slope
    elif NAME == "logistic":
        value = tl.sigmoid(z)
        slope = value * (1 - value)
    elif NAME == "swish":
        gate = tl.sigmoid(z)
        value = z * gate
        slope = gate + value * (1 - gate)
    elif NAME == "mish":
        # With e = exp(z) and n = e * (e + 2), tanh(softplus(z)) is n / (n + 2).
        e = tl.exp2(tl.minimum(z, 20.0) * _LOG2_E)
        n = e * (e + 2)
        root = tl.rsqrt(n + 2)  # rsqrt is one instruction, whereas a division takes several.
        inverse = root * root
        value = z * n * inverse
        slope = (n + 4 * tl.minimum(z, 20.0) * (n - e) * inverse) * inverse
    else:
        value = z
        slope = tl.full(z.shape, 1.0, tl.float32)
    return value, slope


@triton.jit
def _load_row(vector: tl.tensor, column: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(vector + column, column < channels, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _load_affine(
    statistics: tl.tensor, column: tl.tensor, channels: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the mean, gain and bias. The activation's input is (x - mean) * gain + bias."""
    return (
        _load_row(statistics, column, channels),
        _load_row(statistics + channels, column, channels),
        _load_row(statistics + 2 * channels, column, channels),
    )


@triton.jit
def _store_partials(
    partials: tl.tensor, first: tl.tensor, second: tl.tensor, column: tl.tensor, channels: int
) -> None:
    at = partials + tl.program_id(1) * 2 * channels + column
    tl.store(at, tl.sum(first, 0), column < channels)
    tl.store(at + channels, tl.sum(second, 0), column < channels)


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
    _store_partials(partials, first, second, column, channels)


@triton.jit(do_not_specialize=["rows", "parts"])
def _finish_moments(
    x: tl.tensor,
    partials: tl.tensor,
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
    mean = tl.load(x + column, inside).to(tl.float32) + offset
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
    mean, gain, bias = _load_affine(statistics, column, channels)
    centred = load_tile(x, channels, row, column, inside) - mean
    value, _ = _activate(centred * gain + bias, ACTIVATION)
    if residuals is not None:
        value, _ = _activate(value + load_slices(residuals, row, column, inside), SUM_ACTIVATION)
    store_slices(outputs, row, column, inside, value)


@triton.jit(do_not_specialize=["rows"])
def _sum_gradients(
    x: tl.tensor,
    dys: tl.tuple,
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
    mean, gain, bias = _load_affine(statistics, column, channels)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for back in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        row = (tiles - 1 - back) * ROWS + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        centred = load_tile(x, channels, row, column, inside) - mean
        _, slope = _activate(centred * gain + bias, ACTIVATION)
        dz = load_slices(dys, row, column, inside) * slope
        first += dz
        second += dz * centred
    _store_partials(partials, first, second, column, channels)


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


@triton.jit(do_not_specialize=["rows"])
def _input_gradient(
    x: tl.tensor,
    dys: tl.tuple,
    dx: tl.tensor,
    totals: tl.tensor,
    statistics: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(rows, channels, ROWS, COLUMNS)
    mean, gain, bias = _load_affine(statistics, column, channels)
    through_mean = _load_row(totals + 2 * channels, column, channels)
    through_variance = _load_row(totals + 3 * channels, column, channels)
    centred = load_tile(x, channels, row, column, inside) - mean
    _, slope = _activate(centred * gain + bias, ACTIVATION)
    dz = load_slices(dys, row, column, inside) * slope
    gradient = gain * dz - (through_mean + centred * through_variance)
    store_tile(dx, channels, row, column, inside, gradient)


class _Tiling:
    def __init__(self, x: Tensor, gradients: Sequence[Tensor] = ()) -> None:
        channels = x.shape[1]
        self.rows = rows = x.numel() // channels
        height, width = choose_tile(channels, _SUM_ELEMENTS)
        across = triton.cdiv(channels, width)
        self.parts = min(triton.cdiv(rows, height), triton.cdiv(_SUMMING_PROGRAMS, across))
        self.sum_grid = across, self.parts
        # Each pipeline stage after the first holds one tile of every input in shared memory.
        stage_bytes = _SUM_ELEMENTS * sum(each.element_size() for each in (x, *gradients))
        self.sum_tile = {
            "ROWS": height,
            "COLUMNS": width,
            "STAGES": min(_SUM_STAGES, 1 + _PREFETCH_BYTES // stage_bytes),
            "num_warps": _SUM_WARPS,
        }

        self.total_grid = (triton.cdiv(channels, _TOTAL_COLUMNS),)
        self.total_tile = {
            "PARTS": triton.next_power_of_2(_SUMMING_PROGRAMS),
            "COLUMNS": _TOTAL_COLUMNS,
        }

        height, width = choose_tile(channels, _APPLY_ELEMENTS)
        self.apply_grid = (triton.cdiv(rows, height) * across,)
        self.apply_tile = {"ROWS": height, "COLUMNS": width, "num_warps": _APPLY_WARPS}


def measure_statistics(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    momentum: float,
    epsilon: float,
) -> Tensor:
    """Return the batch's (mean, gain, bias, 1 / std), and update the running statistics."""
    t, channels = _Tiling(x), x.shape[1]
    statistics = x.new_empty((4, channels), dtype=torch.float32)
    partials = statistics.new_empty((t.parts, 2, channels))
    launch(_sum_moments, t.sum_grid, x, partials, t.rows, channels, **t.sum_tile)
    launch(
        _finish_moments, t.total_grid,
        x, partials, statistics, scale, bias, *running, t.rows, t.parts, channels,
        momentum, epsilon, **t.total_tile,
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


def batch_norm_backward(
    gradients: Sequence[tuple[int, Tensor]], x: Tensor, statistics: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dx, dscale and dbias. `gradients` has a (first channel, dy) pair for each output."""
    t = _Tiling(x, [dy for _, dy in gradients])
    channels, dys = x.shape[1], to_slices(gradients)
    dx, totals = torch.empty_like(x), torch.empty_like(statistics)
    shared = statistics, t.rows, channels, activation
    partials = statistics.new_empty((t.parts, 2, channels))
    launch(_sum_gradients, t.sum_grid, x, dys, partials, *shared, **t.sum_tile)
    launch(
        _finish_gradients, t.total_grid,
        partials, statistics, totals, t.rows, t.parts, channels, **t.total_tile,
    )  # fmt: skip
    launch(_input_gradient, t.apply_grid, x, dys, dx, totals, *shared, **t.apply_tile)
    return dx, totals[1], totals[0]
