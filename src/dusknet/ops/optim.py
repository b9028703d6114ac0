"""SGD, Adam, AdamW, and gradient scaling and clipping.

All parameters are packed into one tensor of shape (blocks, BLOCK). No block spans two parameters.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.backend import use_triton

BLOCK = 1024


class UpdateArgs(NamedTuple):
    """The arguments of an optimiser step. They are device tensors, so a step needs no host sync."""

    weights: Tensor
    gradients: Tensor
    """The accumulated gradients, which the update clears."""
    rules: Tensor
    """The learning rate multiplier and the weight decay of each block of `BLOCK` weights."""
    rate: Tensor
    gradient_scale: Tensor
    """The factor for the gradients. Zero skips the update, even if the gradients are NaN."""


class ClipRules(NamedTuple):
    spike: int
    """The gradient's norm is clipped to this multiple of its running average, the typical norm."""
    warm_up_steps: int
    """The number of steps before clipping starts. It is also the span of the running average."""
    growth_interval: int
    """The loss scale doubles after this many steps in a row with finite gradients."""
    max_loss_scale: int
    max_norm: float = 0.0
    """A fixed limit on the unscaled gradient's norm, from the first step on. 0 means no limit."""


def sgd(args: UpdateArgs, velocities: Tensor, momentum: float) -> None:
    if use_triton(args.weights.device):
        from dusknet.kernels.triton import optim

        optim.sgd(args, velocities, momentum)
        return
    gradient, rate, enabled = _scale_gradient(args, add_decay=True)
    torch.where(enabled, gradient.add_(velocities, alpha=momentum), velocities, out=velocities)
    args.weights.addcmul_(rate, velocities, value=-1)
    args.gradients.zero_()


def adam(
    args: UpdateArgs,
    moments: Tensor,
    steps_taken: Tensor,
    betas: tuple[float, float],
    epsilon: float,
    decoupled: bool = False,
) -> None:
    """Take one Adam step. `moments` stacks the running means of the gradient and its square.

    With `decoupled`, this is AdamW: the decay shrinks the weights and is no part of the gradient.
    """
    steps_taken += args.gradient_scale != 0
    corrections = torch.stack([1 - beta ** steps_taken.clamp(min=1) for beta in betas])
    if use_triton(args.weights.device):
        from dusknet.kernels.triton import optim

        optim.adam(args, moments, corrections, betas, epsilon, decoupled)
        return
    gradient, rate, enabled = _scale_gradient(args, add_decay=not decoupled)
    if decoupled:
        args.weights.mul_(1 - rate * args.rules[:, 1:])
    mean, mean_square = moments
    gradient.masked_fill_(~enabled, 0)  # `lerp_` by 0 would still let a NaN into the moments.
    mean.lerp_(gradient, (1 - betas[0]) * enabled.to(mean.dtype))
    mean_square.lerp_(gradient.square_(), (1 - betas[1]) * enabled.to(mean.dtype))
    denominator = torch.div(mean_square, corrections[1], out=gradient).sqrt_().add_(epsilon)
    direction = torch.div(mean, denominator, out=gradient)
    args.weights.addcmul_(rate / corrections[0], direction, value=-1)
    args.gradients.zero_()


def scale_and_clip(
    scaled_norm: Tensor, state: Tensor, scales_loss: bool, rules: ClipRules
) -> Tensor:
    """Return the factor that unscales and clips the gradient, and update `state` in place.

    `state` holds the loss scale, the gradient norm's running average, and three counts of steps:
    those with finite gradients, those since the loss scale changed, and those skipped in a row.
    """
    if use_triton(state.device):
        from dusknet.kernels.triton import optim

        return optim.scale_and_clip(scaled_norm, state, scales_loss, rules)
    loss_scale, typical_norm, steps, steps_since_change, skipped_in_a_row = state
    norm = scaled_norm / loss_scale
    finite = norm < math.inf
    is_warm = steps >= rules.warm_up_steps
    limit = F.threshold(rules.spike * typical_norm * is_warm, 0, math.inf)  # 0 means no limit.
    tighter_limit = limit.clamp(max=rules.max_norm or math.inf)
    scale = ((tighter_limit / norm).clamp(max=1) / loss_scale).nan_to_num(0)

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


def _scale_gradient(args: UpdateArgs, add_decay: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scaled gradient, each block's learning rate, and whether to update.

    The gradients' buffer is scaled in place and then serves as scratch memory, because on a CPU a
    temporary of this size costs more in page faults than the arithmetic does.
    """
    gradient = args.gradients.mul_(args.gradient_scale)
    if add_decay:
        gradient.addcmul_(args.rules[:, 1:], args.weights)
    enabled = args.gradient_scale != 0
    return gradient, args.rate * enabled * args.rules[:, :1], enabled
