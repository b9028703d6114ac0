"""Deciding, on the device, how much of a gradient to believe."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.backend import use_triton

_SPIKE = 10
_STEPS_TO_LEARN_TYPICAL = 10
_CALM_STEPS_TO_DOUBLE = 200
_LARGEST_LOSS_SCALE = 256


class GradScaler:
    """Skips a non-finite gradient, clips a spike, and keeps fp16's gradients within its range.

    The IoU losses multiply by exp(output), so one wild box can outweigh a whole batch and send a
    run to NaN. A gradient of over ten times the recent norm is therefore scaled back to that.
    """

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self._scales_loss = scales_loss
        # Deltas are summed over the batch, not averaged, so 1 is already a fair scale.
        self.state = torch.tensor([1.0, 0, 0, 0, 0], device=device)
        self.loss_scale, self.typical_norm, self.steps, self.calm_steps, self.skipped_in_a_row = (
            self.state
        )
        self._doubling, self._halving = torch.tensor([2, 0.5], device=device)

    def gradient_scale(self, gradients: Tensor) -> Tensor:
        """The factor that undoes the loss scale and clips. Zero means that the step is skipped."""
        scaled_norm = torch.linalg.vector_norm(gradients)
        if use_triton(gradients.device):
            from dusknet.kernels.triton.optim import scale_and_clip

            rules = _SPIKE, _STEPS_TO_LEARN_TYPICAL, _CALM_STEPS_TO_DOUBLE, _LARGEST_LOSS_SCALE
            return scale_and_clip(scaled_norm, self.state, self._scales_loss, rules)

        norm = scaled_norm / self.loss_scale
        finite = norm < math.inf
        learnt = self.steps >= _STEPS_TO_LEARN_TYPICAL
        limit = F.threshold(_SPIKE * self.typical_norm * learnt, 0, math.inf)  # 0 is no limit
        scale = ((limit / norm).clamp(max=1) / self.loss_scale).nan_to_num(0)

        self.steps += finite
        self.skipped_in_a_row.add_(1).masked_fill_(finite, 0)
        believed = torch.where(finite, norm.minimum(limit), self.typical_norm)
        self.typical_norm.lerp_(believed, self.steps.clamp(1, _STEPS_TO_LEARN_TYPICAL).reciprocal())
        if self._scales_loss:
            self._adapt_loss_scale(finite)
        return scale

    def _adapt_loss_scale(self, finite: Tensor) -> None:
        self.calm_steps.add_(1).mul_(finite).remainder_(_CALM_STEPS_TO_DOUBLE)
        changed = self.loss_scale * torch.where(finite, self._doubling, self._halving)
        torch.where(self.calm_steps == 0, changed, self.loss_scale, out=self.loss_scale)
        self.loss_scale.clamp_(max=_LARGEST_LOSS_SCALE)
