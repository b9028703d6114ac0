"""`training.guard`'s decision in one launch. As thirty, it shows in a small network's iteration."""

import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.support import launch


@triton.jit
def _scale_and_clip(
    scaled_norm: tl.tensor,
    state: tl.tensor,
    scale: tl.tensor,
    SCALES_LOSS: tl.constexpr,
    SPIKE: tl.constexpr,
    STEPS_TO_LEARN: tl.constexpr,
    CALM_STEPS: tl.constexpr,
    LARGEST_LOSS_SCALE: tl.constexpr,
) -> None:
    loss_scale, typical, steps = tl.load(state), tl.load(state + 1), tl.load(state + 2)
    calm_steps, skipped = tl.load(state + 3), tl.load(state + 4)
    norm = tl.load(scaled_norm) / loss_scale
    finite = norm < float("inf")
    is_spike = (steps >= STEPS_TO_LEARN) & (typical > 0) & (norm > SPIKE * typical)
    believed = tl.where(is_spike, SPIKE * typical, norm)
    tl.store(scale, tl.where(finite, tl.where(is_spike, believed / norm, 1) / loss_scale, 0))

    if finite:
        tl.store(state + 1, typical + (believed - typical) / tl.minimum(steps + 1, STEPS_TO_LEARN))
        tl.store(state + 2, steps + 1)
    tl.store(state + 4, tl.where(finite, 0, skipped + 1))
    if SCALES_LOSS:
        stays = finite & (calm_steps + 1 < CALM_STEPS)
        changed = tl.minimum(loss_scale * tl.where(finite, 2, 0.5), LARGEST_LOSS_SCALE)
        tl.store(state, tl.where(stays, loss_scale, changed))
        tl.store(state + 3, tl.where(stays, calm_steps + 1, 0))


def scale_and_clip(
    scaled_norm: Tensor, state: Tensor, scales_loss: bool, rules: tuple[int, ...]
) -> Tensor:
    scale = state.new_empty(())
    launch(_scale_and_clip, (1,), scaled_norm, state, scale, scales_loss, *rules, num_warps=1)
    return scale
