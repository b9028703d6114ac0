from math import inf, nan

import pytest
import torch

from dusknet.training.grad_scaler import GradScaler

# Zeros, a spike before any norm is typical, then spikes, overflows, and calm to the largest scale.
NORMS = [nan, 0, 0, 1, 90, *[1] * 9, 1e4, 2, inf, nan, 0, 1e4, *[1, 2] * 410]


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, of 0 / 0
@pytest.mark.parametrize("scales_loss", [False, True])
def test_the_triton_kernel_decides_as_pytorch_does(triton_device, monkeypatch, scales_loss):
    def decisions(kernels):
        monkeypatch.setenv("DUSKNET_KERNELS", kernels)
        guard, rows = GradScaler(triton_device, scales_loss), []
        guard.loss_scale.fill_(256 if scales_loss else 1)
        for norm in NORMS:
            scale = guard.compute_scale(norm * guard.loss_scale[None])
            rows.append([scale.item(), *guard.state.tolist()])
        return torch.tensor(rows)

    torch.testing.assert_close(decisions("triton"), decisions("plain"), atol=0, rtol=1e-5)
