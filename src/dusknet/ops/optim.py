"""SGD and Adam on flat buffers of shape (blocks, BLOCK). No block spans two parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from dusknet.kernels.backend import use_triton

BLOCK = 1024


class UpdateArgs(NamedTuple):
    """All on the device, so that an update never waits for the host."""

    weights: Tensor
    gradients: Tensor
    """Cleared by the update."""
    rules: Tensor
    """For each block, its multiple of the rate and its weight decay."""
    rate: Tensor
    gradient_scale: Tensor
    """Multiplies the gradients. Zero skips the update, whatever they hold."""


def sgd(step: UpdateArgs, velocities: Tensor, momentum: float) -> None:
    if use_triton(step.weights.device):
        from dusknet.kernels.triton import optim

        optim.sgd(step, velocities, momentum)
        return
    gradient, rate, taken = _take_gradient(step)
    torch.where(taken, gradient.add_(velocities, alpha=momentum), velocities, out=velocities)
    step.weights.addcmul_(rate, velocities, value=-1)


def adam(
    step: UpdateArgs,
    moments: Tensor,
    steps_taken: Tensor,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """`moments` stacks the gradient's running mean and running square."""
    steps_taken += step.gradient_scale != 0
    corrections = torch.stack([1 - beta ** steps_taken.clamp(min=1) for beta in betas])
    if use_triton(step.weights.device):
        from dusknet.kernels.triton import optim

        optim.adam(step, moments, corrections, betas, epsilon)
        return
    gradient, rate, taken = _take_gradient(step)
    for moment, sample, beta in zip(moments, (gradient, gradient.square()), betas, strict=True):
        torch.where(taken, moment.lerp(sample, 1 - beta), moment, out=moment)
    spread = (moments[1] / corrections[1]).sqrt_().add_(epsilon)
    step.weights.addcdiv_(rate / corrections[0] * moments[0], spread, value=-1)


def _take_gradient(step: UpdateArgs) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient with its decay, each block's rate, and whether the step counts."""
    gradient = (step.gradients * step.gradient_scale).addcmul_(step.rules[:, 1:], step.weights)
    step.gradients.zero_()
    taken = step.gradient_scale != 0
    return gradient, step.rate * taken * step.rules[:, :1], taken
