from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from dusknet.ops.optim import BLOCK, UpdateArgs, adam, sgd

RATE, RULES = 0.1, [(1.0, 0.01), (0.5, 0.0)]


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw"])
def test_equals_torch_optim_and_skips_on_request(any_path, kind):
    weights = torch.randn(2, BLOCK, device=any_path)
    references = [row.clone().requires_grad_() for row in weights]
    groups = [
        {"params": [reference], "lr": RATE * multiple, "weight_decay": decay}
        for reference, (multiple, decay) in zip(references, RULES, strict=True)
    ]
    peers = {"sgd": partial(SGD, momentum=0.9), "adam": Adam, "adamw": AdamW}
    peer = peers[kind](groups)
    moments, taken = weights.new_zeros(2, 2, BLOCK), weights.new_zeros(())

    for scale in 0, 0.5, 0.5, 0, 0.25:
        gradients = torch.randn_like(weights) if scale else torch.full_like(weights, torch.nan)
        if scale:
            for reference, gradient in zip(references, gradients, strict=True):
                reference.grad = gradient * scale
            peer.step()
        step = UpdateArgs(weights, gradients, *map(weights.new_tensor, (RULES, RATE, scale)))
        if kind == "sgd":
            sgd(step, moments[0], 0.9)
        else:
            adam(step, moments, taken, (0.9, 0.999), 1e-8, decoupled=kind == "adamw")
        assert not gradients.any()
        torch.testing.assert_close(weights, torch.stack(references).detach(), atol=1e-4, rtol=1e-4)
