"""Deciding, on the device, how much of a gradient to believe."""

import torch
from torch import Tensor

_SPIKE = 10
_STEPS_TO_LEARN_TYPICAL = 10
_CALM_STEPS_TO_DOUBLE = 200
_LARGEST_LOSS_SCALE = 256


class GradientGuard:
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

    def gradient_scale(self, gradients: Tensor) -> Tensor:
        """The factor that undoes the loss scale and clips. Zero means that the step is skipped."""
        norm = torch.linalg.vector_norm(gradients) / self.loss_scale
        finite = norm.isfinite()
        limit = _SPIKE * self.typical_norm
        spike = (self.steps >= _STEPS_TO_LEARN_TYPICAL) & (norm > limit) & (limit > 0)
        clip = torch.where(spike, limit / norm, 1)
        scale = torch.where(finite, clip / self.loss_scale, 0)

        self.steps += finite
        self.skipped_in_a_row.copy_(torch.where(finite, 0, self.skipped_in_a_row + 1))
        believed = torch.where(finite, norm * clip, self.typical_norm)
        self.typical_norm.lerp_(believed, 1 / self.steps.clamp(1, _STEPS_TO_LEARN_TYPICAL))
        if self._scales_loss:
            self._adapt_loss_scale(finite)
        return scale

    def _adapt_loss_scale(self, finite: Tensor) -> None:
        self.calm_steps.copy_(torch.where(finite, (self.calm_steps + 1) % _CALM_STEPS_TO_DOUBLE, 0))
        factor = torch.where(finite, torch.where(self.calm_steps == 0, 2.0, 1.0), 0.5)
        self.loss_scale.mul_(factor).clamp_(max=_LARGEST_LOSS_SCALE)
