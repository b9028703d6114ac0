"""The Numba augmentation kernel against its PyTorch reference."""

import numpy as np
import pytest
import torch

from dusknet.data.augment.render import choose_renderer
from dusknet.kernels.cpu.render import render
from dusknet.ops.augment import PATCH, render_reference


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (23, 57)])
def test_random_patches(shape, channels):
    rng = np.random.default_rng(0)
    for trial in range(20):
        sources = list(rng.integers(256, size=(2, *shape, channels), dtype=np.uint8))
        patches = np.zeros(2, PATCH)
        extent = np.array(shape[::-1]) + 2
        patches["step"] = rng.uniform(-1, 1, (2, 2)) * extent / 20
        patches["shear"] = rng.uniform(-0.2, 0.2, (2, 2)) * (trial % 2)
        patches["origin"] = rng.random((2, 2)) * extent - 1
        patches["window"] = (0, 0, 37, 19), rng.integers((38, 20, 38, 20))  # Some are empty.
        patches["fill"], patches["opacity"] = rng.uniform(0, 255, (2, 3)), (1, 0.5)
        patches["hue"] = 0, rng.uniform(-0.5, 0.5)
        patches["saturation"], patches["exposure"] = rng.uniform(0.5, 2, (2, 2)) ** (trial % 3)
        got, want = np.full((2, 19, 37, channels), 128, np.uint8)
        render(sources, patches, got)
        render_reference(sources, patches, want)
        difference = np.abs(got.astype(int) - want)
        assert difference.max() <= 1 and difference.mean() < 0.05


def test_the_loader_uses_the_kernel_unless_told_otherwise(monkeypatch):
    assert choose_renderer(torch.device("cpu"), 3)._render is render
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    assert choose_renderer(torch.device("cpu"), 3)._render is render_reference
