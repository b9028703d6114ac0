from math import inf, nan

import pytest
import torch

from dusknet.training.optimizer import GradScaler

# The norms cover zeros, a spike during warm-up, later spikes, overflows, and then enough normal
# steps for the loss scale to reach its maximum.
NORMS = [nan, 0, 0, 1, 90, *[1] * 9, 1e4, 2, inf, nan, 0, 1e4, *[1, 2] * 410]


@pytest.mark.filterwarnings("ignore:invalid value")  # Triton's interpreter warns about 0 / 0.
@pytest.mark.parametrize("scales_loss", [False, True])
def test_the_triton_kernel_decides_as_pytorch_does(triton_device, monkeypatch, scales_loss):
    def decisions(kernels):
        monkeypatch.setenv("DUSKNET_KERNELS", kernels)
        scaler, rows = GradScaler(triton_device, scales_loss), []
        scaler.loss_scale.fill_(256 if scales_loss else 1)
        for norm in NORMS:
            scale = scaler.compute_scale(norm * scaler.loss_scale[None])
            rows.append([scale.item(), *scaler.state.tolist()])
        return torch.tensor(rows)

    torch.testing.assert_close(decisions("triton"), decisions("plain"), atol=0, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_max_norm_limits_the_unscaled_gradient(any_path):
    scaler = GradScaler(any_path, scales_loss=True, max_norm=20.0)
    scaler.loss_scale.fill_(64)
    results = []
    # The last norm is a spike, so the limit of ten times the recent norm is the tighter one.
    for norm in 80, inf, nan, *[0.5] * 40, 500:
        gradient = norm * scaler.loss_scale[None]
        results.append(float(scaler.compute_scale(gradient) * gradient.nan_to_num(1, 1)))
    assert results[:-1] == pytest.approx([20, 0, 0, *[0.5] * 40]) and 5 < results[-1] < 10
    assert scaler.loss_scale == 16
