"""SGD and Adam on flat buffers of shape (blocks, BLOCK). No block spans two parameters."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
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


class ClipRules(NamedTuple):
    spike: int
    """A gradient is clipped to this multiple of the typical norm."""
    warm_up_steps: int
    """The typical norm is a running mean over so many steps, and nothing is clipped before then."""
    growth_interval: int
    """The loss scale doubles after so many finite steps in a row."""
    max_loss_scale: int


def scale_and_clip(
    scaled_norm: Tensor, state: Tensor, scales_loss: bool, rules: ClipRules
) -> Tensor:
    """Return the factor for a gradient of that norm, and update `state` in place.

    `state` holds the loss scale, the typical norm, and the counts of finite steps, of steps since
    the loss scale changed, and of steps skipped in a row.
    """
    if use_triton(state.device):
        from dusknet.kernels.triton import optim

        return optim.scale_and_clip(scaled_norm, state, scales_loss, rules)
    loss_scale, typical_norm, steps, steps_since_change, skipped_in_a_row = state
    norm = scaled_norm / loss_scale
    finite = norm < math.inf
    is_warm = steps >= rules.warm_up_steps
    limit = F.threshold(rules.spike * typical_norm * is_warm, 0, math.inf)  # 0 means no limit.
    scale = ((limit / norm).clamp(max=1) / loss_scale).nan_to_num(0)

    steps += finite
    skipped_in_a_row.add_(1).masked_fill_(finite, 0)
    clipped_norm = torch.where(finite, norm.minimum(limit), typical_norm)
    typical_norm.lerp_(clipped_norm, steps.clamp(1, rules.warm_up_steps).reciprocal())
    if scales_loss:
        steps_since_change.add_(1).mul_(finite).remainder_(rules.growth_interval)
        changed = torch.where(finite, 2 * loss_scale, loss_scale / 2)
        torch.where(steps_since_change == 0, changed, loss_scale, out=loss_scale)
        loss_scale.clamp_(max=rules.max_loss_scale)
    return scale


def _take_gradient(step: UpdateArgs) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient with its decay, each block's rate, and whether the step counts."""
    gradient = (step.gradients * step.gradient_scale).addcmul_(step.rules[:, 1:], step.weights)
    step.gradients.zero_()
    taken = step.gradient_scale != 0
    return gradient, step.rate * taken * step.rules[:, :1], taken
