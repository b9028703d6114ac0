"""Half-precision 1x1 convolutions that do part of their batch norm's work.

The forward kernel sums each filter's outputs and their squares in its epilogue, so batch norm needs
no pass of its own to find its statistics.

The backward kernel is for narrow layers, which are bound by memory. It computes a tile of the
convolution's output gradient and uses it for both the input's and the weights' gradients, so that
gradient is never stored. A program keeps all the weights, and its share of their gradient, on chip.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.batch_norm import (
    MAX_PARTIAL_SUMS,
    Moments,
    Normalized,
    NormGradient,
    compute_input_gradient,
    compute_output,
    load_affine,
    load_gradient_terms,
    store_partials,
)
from dusknet.kernels.triton.hardware import Occupancy, describe_gpu
from dusknet.kernels.triton.rows import (
    empty_channels_last,
    load_slices,
    load_tile,
    pad_side,
    to_matrix,
)

_FORWARD_OCCUPANCY, _FORWARD_OUTPUTS, _FORWARD_DEPTH = Occupancy(4, 3), 8192, 64
_MAX_SIDE = 128  # No side of a tile is longer than this.
_BACKWARD_PIXELS = 32
# This maps the most weights in a backward tile to its occupancy and its pipeline's stages.
_BACKWARD = {4096: (Occupancy(4, 3), 3), 8192: (Occupancy(4, 2), 3), 16384: (Occupancy(8, 1), 4)}
_LARGEST_BACKWARD_BYTES = 160 << 10  # The last of those tiles needs this much shared memory.


@triton.jit(do_not_specialize=["pixels"])
def _pointwise(
    x: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    partials: tl.tensor,
    pitch: int,
    channels: int,
    filters: int,
    pixels: int,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    # The filters are a tile's rows. A thread's accumulators lie along a row, so it adds up most of
    # a filter's outputs without help from other threads.
    filter = tl.program_id(0) * FILTERS + tl.arange(0, FILTERS)
    has_filter = (filter < filters)[:, None]
    first, second = tl.zeros((FILTERS,), tl.float32), tl.zeros((FILTERS,), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(pixels, PIXELS), tl.num_programs(1)):
        pixel = tile * PIXELS + tl.arange(0, PIXELS)[None, :]
        sums = tl.zeros((FILTERS, PIXELS), tl.float32)
        for step in range(STEPS):
            channel = step * DEPTH + tl.arange(0, DEPTH)
            across, down = channel[None, :], channel[:, None]
            has_weight = has_filter & (across < channels)
            weights = tl.load(weight + filter[:, None] * channels + across, has_weight, other=0)
            has_input = (pixel < pixels) & (down < channels)
            inputs = tl.load(x + pixel.to(tl.int64) * pitch + down, has_input, other=0)
            sums = tl.dot(weights, inputs, sums)
        rounded = sums.to(z.dtype.element_ty)
        at = z + pixel.to(tl.int64) * filters + filter[:, None]
        tl.store(at, rounded, has_filter & (pixel < pixels))
        value = rounded.to(tl.float32)
        first += tl.sum(value, 1)
        second += tl.sum(value * value, 1)
    store_partials(partials, first, second, filter, filters)


@triton.jit(do_not_specialize=["pixels"])
def _pointwise_gradients(
    x: tl.tensor,
    x_statistics: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    dys: tl.tuple,
    statistics: tl.tensor,
    totals: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    pitch: int,
    channels: int,
    filters: int,
    pixels: int,
    X_ACTIVATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    PIXELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With `x_statistics`, the input is the batch norm of `x`, which is applied as `x` loads."""
    channel, filter = tl.arange(0, CHANNELS), tl.arange(0, FILTERS)
    weight_at = filter[None, :] * channels + channel[:, None]
    has_weight = (filter < filters)[None, :] & (channel < channels)[:, None]
    weights = tl.load(weight + weight_at, has_weight, other=0)
    terms = load_gradient_terms(statistics, totals, filter, filters)
    if x_statistics is not None:
        x_affine = load_affine(x_statistics, channel, channels)
    sums = tl.zeros((CHANNELS, FILTERS), tl.float32)
    tiles = tl.cdiv(pixels, PIXELS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        pixel = tile * PIXELS + tl.arange(0, PIXELS)
        inside = (pixel < pixels)[:, None] & (filter < filters)[None, :]
        outputs = load_tile(z, filters, pixel, filter, inside)
        dy = load_slices(dys, pixel, filter, inside)
        dz = compute_input_gradient(outputs, dy, terms, ACTIVATION).to(z.dtype.element_ty)

        row = pixel[:, None].to(tl.int64)
        has_input = (pixel < pixels)[:, None] & (channel < channels)[None, :]
        inputs = tl.load(x + row * pitch + channel[None, :], has_input, other=0)
        if x_statistics is not None:
            normalized = compute_output(inputs.to(tl.float32), x_affine, X_ACTIVATION)
            inputs = tl.where(has_input, normalized, 0.0).to(z.dtype.element_ty)
        # Both products take `dz` as their right operand, so one copy in shared memory serves both.
        tl.store(dx + row * channels + channel[None, :], tl.dot(weights, dz.T).T, has_input)
        sums = tl.dot(inputs.T, dz, sums)
    tl.store(partials + tl.program_id(0) * filters * channels + weight_at, sums, has_weight)


def convolve(x: Tensor, weight: Tensor) -> tuple[Tensor, Moments]:
    (x, pitch), (filters, channels) = to_matrix(x), weight.shape[:2]
    z = empty_channels_last((len(x), filters, *x.shape[2:]), x.dtype, x.device)
    height, depth = min(pad_side(filters), _MAX_SIDE), min(pad_side(channels), _FORWARD_DEPTH)
    width, pixels = min(_FORWARD_OUTPUTS // height, _MAX_SIDE), z.numel() // filters
    across = triton.cdiv(filters, height)
    fitting = max(_FORWARD_OCCUPANCY.count_programs(x.device) // across, 1)
    parts = min(triton.cdiv(pixels, width), fitting, MAX_PARTIAL_SUMS)
    partials = x.new_empty((parts, 2, filters), dtype=torch.float32)
    launch(
        _pointwise, (across, parts),
        x, weight.contiguous(), z, partials, pitch, channels, filters, pixels,
        width, height, depth, triton.cdiv(channels, depth), **_FORWARD_OCCUPANCY.options,
    )  # fmt: skip
    return z, Moments(partials, pixels)


def can_compute_gradients(weight: Tensor) -> bool:
    """Whether the layer is narrow enough for the backward kernel."""
    filters, channels = map(pad_side, weight.shape[:2])
    has_room = describe_gpu(weight.device).shared_bytes >= _LARGEST_BACKWARD_BYTES
    return max(filters, channels) <= _MAX_SIDE and (has_room or min(filters, channels) < _MAX_SIDE)


def compute_gradients(
    x: Tensor | Normalized, weight: Tensor, dz: NormGradient
) -> tuple[Tensor, Tensor]:
    """Return the input's gradient, and parts of the weights' gradient to be summed over axis 0."""
    x_statistics, x_activation = None, None
    if isinstance(x, Normalized):
        x, x_statistics, x_activation = x
    (x, pitch), (filters, channels) = to_matrix(x), weight.shape[:2]
    height, width, pixels = pad_side(channels), pad_side(filters), x.numel() // channels
    occupancy, stages = next(each for most, each in _BACKWARD.items() if height * width <= most)
    parts = min(triton.cdiv(pixels, _BACKWARD_PIXELS), occupancy.count_programs(x.device))
    dx = empty_channels_last(x.shape, x.dtype, x.device)
    partials = x.new_empty((parts, *weight.shape), dtype=torch.float32)
    launch(
        _pointwise_gradients, (parts,),
        x, x_statistics, weight.contiguous(), *dz.arguments, dx, partials, pitch, channels, filters,
        pixels, x_activation, dz.activation, height, width, _BACKWARD_PIXELS, stages,
        **occupancy.options,
    )  # fmt: skip
    return dx, partials
