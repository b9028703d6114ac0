"""The optimiser's kernels: gradient scaling and clipping, SGD, Adam and AdamW.

`dusknet.ops.optim` has the PyTorch equivalents and explains the arguments.
"""

import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch


@triton.jit
def _load_block(
    weights: tl.tensor,
    gradients: tl.tensor,
    rules: tl.tensor,
    rate: tl.tensor,
    gradient_scale: tl.tensor,
    DECOUPLED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Load a block, and apply the weight decay to the returned gradient or weights."""
    block = tl.program_id(0)
    at = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(gradient_scale)
    weight = tl.load(weights + at)
    block_rate, decay = tl.load(rate) * tl.load(rules + 2 * block), tl.load(rules + 2 * block + 1)
    gradient = tl.load(gradients + at) * scale
    if DECOUPLED:
        weight *= 1 - block_rate * decay
    else:
        gradient += decay * weight
    return at, weight, gradient, block_rate, scale != 0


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
    at, weight, gradient, block_rate, enabled = _load_block(
        weights, gradients, rules, rate, gradient_scale, False, BLOCK
    )
    velocity = momentum * tl.load(velocities + at) + gradient
    if enabled:
        tl.store(velocities + at, velocity)
        tl.store(weights + at, weight - block_rate * velocity)
    tl.store(gradients + at, 0.0)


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
    DECOUPLED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, weight, gradient, block_rate, enabled = _load_block(
        weights, gradients, rules, rate, gradient_scale, DECOUPLED, BLOCK
    )
    mean, square = tl.load(means + at), tl.load(squares + at)
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    denominator = tl.sqrt(square / tl.load(corrections + 1)) + epsilon
    weight -= block_rate * mean / tl.load(corrections) / denominator
    if enabled:
        tl.store(means + at, mean)
        tl.store(squares + at, square)
        tl.store(weights + at, weight)
    tl.store(gradients + at, 0.0)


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
    MAX_NORM: tl.constexpr,
) -> None:
    loss_scale, typical, steps = tl.load(state), tl.load(state + 1), tl.load(state + 2)
    since_change, skipped = tl.load(state + 3), tl.load(state + 4)
    norm = tl.load(scaled_norm) / loss_scale
    finite = norm < float("inf")
    is_spike = (steps >= WARM_UP_STEPS) & (typical > 0) & (norm > SPIKE * typical)
    clipped = tl.where(is_spike, SPIKE * typical, norm)
    allowed = clipped
    if MAX_NORM > 0:
        allowed = tl.minimum(clipped, MAX_NORM)
    tl.store(scale, tl.where(finite, tl.where(allowed < norm, allowed / norm, 1) / loss_scale, 0))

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
    scaled_norm: Tensor, state: Tensor, scales_loss: bool, rules: tuple[float, ...]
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
    decoupled: bool,
) -> None:
    _, blocks, block = moments.shape
    rates = 1 - betas[0], 1 - betas[1]
    launch(_adam, (blocks,), *args, *moments, corrections, *rates, epsilon, decoupled, block)
