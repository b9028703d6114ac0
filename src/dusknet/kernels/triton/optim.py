"""The optimiser's kernels: gradient scaling and clipping, SGD and Adam.

`dusknet.ops.optim` has the PyTorch equivalents and explains the arguments.
"""

import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch


@triton.jit
def _take_gradient(
    weights: tl.tensor,
    gradients: tl.tensor,
    rules: tl.tensor,
    rate: tl.tensor,
    gradient_scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    block = tl.program_id(0)
    at = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(gradient_scale)
    weight = tl.load(weights + at)
    gradient = tl.load(gradients + at) * scale + tl.load(rules + 2 * block + 1) * weight
    tl.store(gradients + at, 0.0)
    return at, weight, gradient, tl.load(rate) * tl.load(rules + 2 * block), scale != 0


@triton.jit
def _sgd(
    weights: tl.tensor,
    gradients: tl.tensor,
    rules: tl.tensor,
    rate: tl.tensor,
    gradient_scale: tl.tensor,
    velocities: tl.tensor,
    momentum: float,
    BLOCK: tl.constexpr,
) -> None:
    at, weight, gradient, block_rate, enabled = _take_gradient(
        weights, gradients, rules, rate, gradient_scale, BLOCK
    )
    if enabled:
        velocity = momentum * tl.load(velocities + at) + gradient
        tl.store(velocities + at, velocity)
        tl.store(weights + at, weight - block_rate * velocity)


@triton.jit
def _adam(
    weights: tl.tensor,
    gradients: tl.tensor,
    rules: tl.tensor,
    rate: tl.tensor,
    gradient_scale: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    corrections: tl.tensor,
    mean_rate: float,
    square_rate: float,
    epsilon: float,
    BLOCK: tl.constexpr,
) -> None:
    at, weight, gradient, block_rate, enabled = _take_gradient(
        weights, gradients, rules, rate, gradient_scale, BLOCK
    )
    if enabled:
        mean, square = tl.load(means + at), tl.load(squares + at)
        mean += mean_rate * (gradient - mean)
        square += square_rate * (gradient * gradient - square)
        tl.store(means + at, mean)
        tl.store(squares + at, square)
        denominator = tl.sqrt(square / tl.load(corrections + 1)) + epsilon
        tl.store(weights + at, weight - block_rate * mean / tl.load(corrections) / denominator)


@triton.jit
def _scale_and_clip(
    scaled_norm: tl.tensor,
    state: tl.tensor,
    scale: tl.tensor,
    SCALES_LOSS: tl.constexpr,
    SPIKE: tl.constexpr,
    WARM_UP_STEPS: tl.constexpr,
    GROWTH_INTERVAL: tl.constexpr,
    MAX_LOSS_SCALE: tl.constexpr,
) -> None:
    loss_scale, typical, steps = tl.load(state), tl.load(state + 1), tl.load(state + 2)
    since_change, skipped = tl.load(state + 3), tl.load(state + 4)
    norm = tl.load(scaled_norm) / loss_scale
    finite = norm < float("inf")
    is_spike = (steps >= WARM_UP_STEPS) & (typical > 0) & (norm > SPIKE * typical)
    clipped = tl.where(is_spike, SPIKE * typical, norm)
    tl.store(scale, tl.where(finite, tl.where(is_spike, clipped / norm, 1) / loss_scale, 0))

    if finite:
        tl.store(state + 1, typical + (clipped - typical) / tl.minimum(steps + 1, WARM_UP_STEPS))
        tl.store(state + 2, steps + 1)
    tl.store(state + 4, tl.where(finite, 0, skipped + 1))
    if SCALES_LOSS:
        stays = finite & (since_change + 1 < GROWTH_INTERVAL)
        changed = tl.minimum(loss_scale * tl.where(finite, 2, 0.5), MAX_LOSS_SCALE)
        tl.store(state, tl.where(stays, loss_scale, changed))
        tl.store(state + 3, tl.where(stays, since_change + 1, 0))


def scale_and_clip(
    scaled_norm: Tensor, state: Tensor, scales_loss: bool, rules: tuple[int, ...]
) -> Tensor:
    scale = state.new_empty(())
    launch(_scale_and_clip, (1,), scaled_norm, state, scale, scales_loss, *rules, num_warps=1)
    return scale


def sgd(args: tuple[Tensor, ...], velocities: Tensor, momentum: float) -> None:
    blocks, block = velocities.shape
    launch(_sgd, (blocks,), *args, velocities, momentum, block)


def adam(
    args: tuple[Tensor, ...],
    moments: Tensor,
    corrections: Tensor,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    _, blocks, block = moments.shape
    rates = 1 - betas[0], 1 - betas[1]
    launch(_adam, (blocks,), *args, *moments, corrections, *rates, epsilon, block)
