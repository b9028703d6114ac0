"""SGD and Adam over all of a network's parameters in one launch, which also clears the gradients.

Everything is laid out in blocks, one a program; see `dusknet.ops.update`.
"""

import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.support import launch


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
    at, weight, gradient, own_rate, taken = _take_gradient(
        weights, gradients, rules, rate, gradient_scale, BLOCK
    )
    if taken:
        velocity = momentum * tl.load(velocities + at) + gradient
        tl.store(velocities + at, velocity)
        tl.store(weights + at, weight - own_rate * velocity)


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
    at, weight, gradient, own_rate, taken = _take_gradient(
        weights, gradients, rules, rate, gradient_scale, BLOCK
    )
    if taken:
        mean, square = tl.load(means + at), tl.load(squares + at)
        mean += mean_rate * (gradient - mean)
        square += square_rate * (gradient * gradient - square)
        tl.store(means + at, mean)
        tl.store(squares + at, square)
        spread = tl.sqrt(square / tl.load(corrections + 1)) + epsilon
        tl.store(weights + at, weight - own_rate * mean / tl.load(corrections) / spread)


def sgd(step: tuple[Tensor, ...], velocities: Tensor, momentum: float) -> None:
    blocks, block = velocities.shape
    launch(_sgd, (blocks,), *step, velocities, momentum, block)


def adam(
    step: tuple[Tensor, ...],
    moments: Tensor,
    corrections: Tensor,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    _, blocks, block = moments.shape
    launch(
        _adam, (blocks,), *step, *moments, corrections, 1 - betas[0], 1 - betas[1], epsilon, block
    )
