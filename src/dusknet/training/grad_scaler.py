"""Loss scaling and gradient clipping, decided on the device so that the host never waits."""

import torch
from torch import Tensor

from dusknet.ops.optim import ClipRules, scale_and_clip

_RULES = ClipRules(spike=10, warm_up_steps=10, growth_interval=200, max_loss_scale=256)


class GradScaler:
    """Skips a non-finite gradient, clips a spike, and keeps fp16's gradients within its range.

    The IoU losses multiply by exp(output), so one wild box can outweigh a whole batch and send a
    run to NaN. A gradient of over ten times the recent norm is therefore scaled back to that.
    """

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self._scales_loss = scales_loss
        # Deltas are summed over the batch, not averaged, so 1 is already a fair loss scale.
        self.state = torch.tensor([1.0, 0, 0, 0, 0], device=device)
        self.loss_scale, *_, self.skipped_in_a_row = self.state

    def compute_scale(self, gradients: Tensor) -> Tensor:
        """Return the factor that undoes the loss scale and clips. Zero means a skipped step."""
        norm = torch.linalg.vector_norm(gradients)
        return scale_and_clip(norm, self.state, self._scales_loss, _RULES)
