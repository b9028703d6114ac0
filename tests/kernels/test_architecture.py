"""DUSKNET_GPU_ARCH, and the tiles that each architecture gets."""

import numpy as np
import pytest
import torch

from dusknet.errors import DusknetError
from dusknet.kernels.specs import ConvSpec

pytest.importorskip("cuda.bindings")

from dusknet.kernels.cuda import conv_mma, conv_tma
from dusknet.kernels.cuda.architecture import GpuInfo, apply_limit

H100, RTX_3090 = GpuInfo(90, 132), GpuInfo(86, 82)


@pytest.mark.parametrize(("name", "most_kib"), [("sm_75", 64), ("sm_86", 99)])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("pixels", [100, 10**4, 10**6])
def test_a_limit_leaves_only_tiles_that_fit(monkeypatch, name, most_kib, size, pixels):
    monkeypatch.setenv("DUSKNET_GPU_ARCH", name)
    weight, row = np.empty((256, size, size, 256), np.float32), np.empty(256, np.float32)
    layer = ConvSpec(weight, row, row, (1, 1), size // 2), torch.float16, pixels
    assert conv_tma.shortlist_tiles(*layer, H100)
    assert not conv_tma.shortlist_tiles(*layer, apply_limit(H100))
    tiles = conv_mma.shortlist_tiles(*layer, apply_limit(H100))
    assert tiles and all(tile.shared_bytes <= most_kib << 10 for tile in tiles)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("sm_70", "must be one of sm_75"), ("sm_89", "needs more"), ("sm_80", "needs more")],
)
def test_an_impossible_limit_is_refused(monkeypatch, name, cause):
    monkeypatch.setenv("DUSKNET_GPU_ARCH", name)
    with pytest.raises(DusknetError, match=cause):
        apply_limit(RTX_3090)
