"""Training-time batch norm fused with its activation.

Each direction is three launches: partial sums over the pixels, their total, and one elementwise
pass. The totals are taken in a fixed order, so results repeat exactly. Backward recomputes the
activation from the convolution's output, which is all that is kept.

The sums walk the rows backwards. Their input was just written front to back, so its tail is still
in the L2 cache, and they leave its head there for the elementwise pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.triton.activations import activate
from dusknet.kernels.triton.rows import load_tile, own_tile, store_tile, strided_rows, tile_shape

_TILE_ELEMENTS = 4096
_WARPS = 8
_SUMMING_PROGRAMS = 512
_TOTAL_COLUMNS = 4


@triton.jit
def _load_row(vector: tl.tensor, column: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(vector + column, column < channels, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _channel_constants(
    statistics: tl.tensor, scale: tl.tensor, bias: tl.tensor, column: tl.tensor, channels: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return (
        _load_row(statistics, column, channels),
        _load_row(statistics + channels, column, channels),
        _load_row(scale, column, channels),
        _load_row(bias, column, channels),
    )


@triton.jit
def _store_partials(
    partials: tl.tensor, first: tl.tensor, second: tl.tensor, column: tl.tensor, channels: int
) -> None:
    at = partials + tl.program_id(0) * 2 * channels + column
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
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Moments about the first pixel do not cancel, however far the mean is from zero.
    pivot = _load_row(x, column, channels)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = (tl.cdiv(rows, ROWS) - 1 - tl.program_id(0)) * ROWS
    while start >= 0:
        row = start + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        offset = tl.where(inside, load_tile(x, channels, row, column, inside) - pivot, 0.0)
        first += offset
        second += offset * offset
        start -= tl.num_programs(0) * ROWS
    _store_partials(partials, first, second, column, channels)


@triton.jit(do_not_specialize=["rows", "parts"])
def _finish_moments(
    x: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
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
    tl.store(statistics + column, mean, inside)
    tl.store(statistics + channels + column, tl.rsqrt(variance + epsilon), inside)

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
    y: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    rows: int,
    channels: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    mean, inverse_deviation, gain, shift = _channel_constants(
        statistics, scale, bias, column, channels
    )
    normal = (load_tile(x, channels, row, column, inside) - mean) * inverse_deviation
    value, _ = activate(normal * gain + shift, ACTIVATION)
    store_tile(y, channels, row, column, inside, value)


@triton.jit(do_not_specialize=["rows"])
def _sum_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    rows: int,
    channels: int,
    dy_step: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mean, inverse_deviation, gain, shift = _channel_constants(
        statistics, scale, bias, column, channels
    )
    dbias = tl.zeros((ROWS, COLUMNS), tl.float32)
    dscale = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = (tl.cdiv(rows, ROWS) - 1 - tl.program_id(0)) * ROWS
    while start >= 0:
        row = start + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < channels)[None, :]
        normal = (load_tile(x, channels, row, column, inside) - mean) * inverse_deviation
        _, slope = activate(normal * gain + shift, ACTIVATION)
        dz = load_tile(dy, dy_step, row, column, inside) * slope
        dbias += dz
        dscale += dz * normal
        start -= tl.num_programs(0) * ROWS
    _store_partials(partials, dbias, dscale, column, channels)


@triton.jit(do_not_specialize=["parts"])
def _finish_gradients(
    partials: tl.tensor,
    totals: tl.tensor,
    parts: int,
    channels: int,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    dbias, dscale = _total_partials(partials, parts, column, channels, PARTS)
    tl.store(totals + column, dbias, column < channels)
    tl.store(totals + channels + column, dscale, column < channels)


@triton.jit(do_not_specialize=["rows"])
def _input_gradient(
    x: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    totals: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    rows: int,
    channels: int,
    dy_step: int,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, channels, ROWS, COLUMNS)
    mean, inverse_deviation, gain, shift = _channel_constants(
        statistics, scale, bias, column, channels
    )
    mean_dbias = _load_row(totals, column, channels) / rows
    mean_dscale = _load_row(totals + channels, column, channels) / rows
    normal = (load_tile(x, channels, row, column, inside) - mean) * inverse_deviation
    _, slope = activate(normal * gain + shift, ACTIVATION)
    dz = load_tile(dy, dy_step, row, column, inside) * slope
    gradient = gain * inverse_deviation * (dz - mean_dbias - normal * mean_dscale)
    store_tile(dx, channels, row, column, inside, gradient)


class _Tiling:
    """How the launches of one layer divide its matrix."""

    def __init__(self, x: Tensor) -> None:
        channels = x.shape[1]
        self.size = x.numel() // channels, channels
        rows, columns = tile_shape(channels, _TILE_ELEMENTS)
        down, across = triton.cdiv(self.size[0], rows), triton.cdiv(channels, columns)
        self.parts = min(down, triton.cdiv(_SUMMING_PROGRAMS, across))
        self.partials = x.new_empty((self.parts, 2, channels), dtype=torch.float32)
        self.tile = {"ROWS": rows, "COLUMNS": columns, "num_warps": _WARPS}
        self.total_tile = {"PARTS": _SUMMING_PROGRAMS, "COLUMNS": _TOTAL_COLUMNS}
        self.summing = (self.parts, across)
        self.totalling = (triton.cdiv(channels, _TOTAL_COLUMNS),)
        self.elementwise = (down * across,)


def batch_norm_forward(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    rolling: tuple[Tensor, Tensor],
    rolling_rate: float,
    epsilon: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The output for a channels-last `x`, and the batch's statistics for the backward pass."""
    t = _Tiling(x)
    rows, channels = t.size
    y = torch.empty_like(x)
    statistics = x.new_empty((2, channels), dtype=torch.float32)
    _sum_moments[t.summing](x, t.partials, *t.size, **t.tile)
    _finish_moments[t.totalling](
        x, t.partials, statistics, *rolling, rows, t.parts, channels, rolling_rate, epsilon,
        **t.total_tile,
    )  # fmt: skip
    _normalize[t.elementwise](x, y, statistics, scale, bias, *t.size, activation, **t.tile)
    return y, statistics


def batch_norm_backward(
    dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor, statistics: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, scale and bias."""
    t = _Tiling(x)
    dy, dy_step = strided_rows(dy)
    dx, totals = torch.empty_like(x), torch.empty_like(statistics)
    shared = statistics, scale, bias, *t.size, dy_step, activation
    _sum_gradients[t.summing](x, dy, t.partials, *shared, **t.tile)
    _finish_gradients[t.totalling](t.partials, totals, t.parts, x.shape[1], **t.total_tile)
    _input_gradient[t.elementwise](x, dy, dx, totals, *shared, **t.tile)
    return dx, totals[1], totals[0]
