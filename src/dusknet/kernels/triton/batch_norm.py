"""Training-time batch norm fused with its activation.

Each direction is three launches: partial sums over the pixels, their total, and one elementwise
pass. The totals are taken in a fixed order, so results repeat exactly. Backward recomputes the
activation from the convolution's output, which is all that is kept.

The sums walk the rows backwards. Their input was just written front to back, so its tail is still
in the L2 cache, and they leave its head there for the elementwise pass.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.activations import activate
from dusknet.kernels.triton.rows import (
    as_bands,
    load_bands,
    load_tile,
    own_tile,
    store_bands,
    store_tile,
    tile_shape,
)

_SUM_ELEMENTS, _SUM_WARPS, _SUM_STAGES, _SUMMING_PROGRAMS = 2048, 4, 3, 512
_PASS_ELEMENTS, _PASS_WARPS = 2048, 4
_TOTAL_COLUMNS = 4
# A block on sm_86, sm_89 or sm_120 has 99 KB of shared memory. Turing has less, but Triton does not
# prefetch there.
_PREFETCH_BYTES = 96 << 10


@triton.jit
def _load_row(vector: tl.tensor, column: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(vector + column, column < channels, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _affine(
    statistics: tl.tensor, column: tl.tensor, channels: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation takes (x - mean) * gain + bias."""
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
    # Moments about the first pixel do not cancel, however far the mean is from zero.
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
    rolling_mean: tl.tensor,
    rolling_variance: tl.tensor,
    rows: int,
    parts: int,
    channels: int,
    rolling_rate: float,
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
    old_mean = tl.load(rolling_mean + column, inside)
    old_variance = tl.load(rolling_variance + column, inside)
    keep = inside & (second < float("inf"))  # one overflow must not spoil the model for good
    tl.store(rolling_mean + column, old_mean + rolling_rate * (mean - old_mean), keep)
    tl.store(
        rolling_variance + column, old_variance + rolling_rate * (unbiased - old_variance), keep
    )


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x: tl.tensor,
    residuals: tl.tuple,
    outputs: tl.tuple,
    statistics: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    mean, gain, bias = _affine(statistics, column, channels)
    centred = load_tile(x, channels, row, column, inside) - mean
    value, _ = activate(centred * gain + bias, ACTIVATION)
    if residuals is not None:
        value += load_bands(residuals, row, column, inside)
    store_bands(outputs, row, column, inside, value)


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
    mean, gain, bias = _affine(statistics, column, channels)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for back in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        row = (tiles - 1 - back) * ROWS + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        centred = load_tile(x, channels, row, column, inside) - mean
        _, slope = activate(centred * gain + bias, ACTIVATION)
        dz = load_bands(dys, row, column, inside) * slope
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
    """The gradients of the bias and the scale, and what each takes from the input's."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < channels
    share = tl.load(statistics + channels + column, inside) / rows
    inverse_deviation = tl.load(statistics + 3 * channels + column, inside)
    dbias, second = _total_partials(partials, parts, column, channels, PARTS)
    dscale = second * inverse_deviation
    tl.store(totals + column, dbias, inside)
    tl.store(totals + channels + column, dscale, inside)
    tl.store(totals + 2 * channels + column, share * dbias, inside)
    tl.store(totals + 3 * channels + column, share * dscale * inverse_deviation, inside)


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
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    mean, gain, bias = _affine(statistics, column, channels)
    through_mean = _load_row(totals + 2 * channels, column, channels)
    through_variance = _load_row(totals + 3 * channels, column, channels)
    centred = load_tile(x, channels, row, column, inside) - mean
    _, slope = activate(centred * gain + bias, ACTIVATION)
    dz = load_bands(dys, row, column, inside) * slope
    gradient = gain * dz - (through_mean + centred * through_variance)
    store_tile(dx, channels, row, column, inside, gradient)


class _Tiling:
    """How the launches of one layer divide its matrix."""

    def __init__(self, x: Tensor, gradients: Sequence[Tensor] = ()) -> None:
        channels = x.shape[1]
        self.rows = rows = x.numel() // channels
        height, width = tile_shape(channels, _SUM_ELEMENTS)
        across = triton.cdiv(channels, width)
        self.parts = min(triton.cdiv(rows, height), triton.cdiv(_SUMMING_PROGRAMS, across))
        self.summing = across, self.parts
        # Each pipeline stage after the first holds one tile of every input in shared memory.
        stage_bytes = _SUM_ELEMENTS * sum(each.element_size() for each in (x, *gradients))
        self.sum_tile = {
            "ROWS": height,
            "COLUMNS": width,
            "STAGES": min(_SUM_STAGES, 1 + _PREFETCH_BYTES // stage_bytes),
            "num_warps": _SUM_WARPS,
        }

        self.totalling = (triton.cdiv(channels, _TOTAL_COLUMNS),)
        self.total_tile = {
            "PARTS": triton.next_power_of_2(_SUMMING_PROGRAMS),
            "COLUMNS": _TOTAL_COLUMNS,
        }

        height, width = tile_shape(channels, _PASS_ELEMENTS)
        self.passing = (triton.cdiv(rows, height) * across,)
        self.pass_tile = {"ROWS": height, "COLUMNS": width, "num_warps": _PASS_WARPS}


def batch_norm_forward(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    rolling: tuple[Tensor, Tensor],
    rolling_rate: float,
    epsilon: float,
    activation: str,
    residual: Tensor | None,
    outputs: Sequence[tuple[int, Tensor]],
) -> Tensor:
    """As `batch_norm_into` says. Returns the batch's statistics, for the backward pass."""
    t, channels = _Tiling(x), x.shape[1]
    statistics = x.new_empty((4, channels), dtype=torch.float32)
    partials = statistics.new_empty((t.parts, 2, channels))
    launch(_sum_moments, t.summing, x, partials, t.rows, channels, **t.sum_tile)
    launch(
        _finish_moments, t.totalling,
        x, partials, statistics, scale, bias, *rolling, t.rows, t.parts, channels,
        rolling_rate, epsilon, **t.total_tile,
    )  # fmt: skip
    normalize(x, statistics, activation, residual, outputs)
    return statistics


def normalize(
    x: Tensor,
    statistics: Tensor,
    activation: str,
    residual: Tensor | None,
    outputs: Sequence[tuple[int, Tensor]],
) -> None:
    t, residuals = _Tiling(x), None if residual is None else as_bands([(0, residual)])
    launch(
        _normalize, t.passing,
        x, residuals, as_bands(outputs), statistics, t.rows, x.shape[1], activation, **t.pass_tile,
    )  # fmt: skip


def batch_norm_backward(
    gradients: Sequence[tuple[int, Tensor]], x: Tensor, statistics: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """From those of the outputs, the gradients of x, scale and bias."""
    t, channels, dys = _Tiling(x, [dy for _, dy in gradients]), x.shape[1], as_bands(gradients)
    dx, totals = torch.empty_like(x), torch.empty_like(statistics)
    shared = statistics, t.rows, channels, activation
    partials = statistics.new_empty((t.parts, 2, channels))
    launch(_sum_gradients, t.summing, x, dys, partials, *shared, **t.sum_tile)
    launch(
        _finish_gradients, t.totalling,
        partials, statistics, totals, t.rows, t.parts, channels, **t.total_tile,
    )  # fmt: skip
    launch(_input_gradient, t.passing, x, dys, dx, totals, *shared, **t.pass_tile)
    return dx, totals[1], totals[0]
