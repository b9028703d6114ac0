import os
import platform
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from support.convolutions import check_sums

from dusknet.kernels.binary import kernels_of

PATH = kernels_of("cpu"), torch.device("cpu")

FOR_AVX2 = """
import torch
from support.convolutions import check_sums, check_thresholds
from dusknet.kernels.binary import kernels_of
from dusknet.kernels.cpu.convolve import convolve

for seed in range(36):
    for check in check_sums, check_thresholds:
        check((kernels_of("cpu"), torch.device("cpu")), seed)
(code,) = convolve.inspect_asm().values()
assert "%ymm" in code and "%zmm" not in code and "vpopcnt" not in code
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_compiled_for_avx2_alone(tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2"}
    env = os.environ | haswell | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", FOR_AVX2], cwd=Path(__file__).parents[1], env=env, check=True
    )
    assert list(tmp_path.rglob("*.nbc")), "nothing was cached"


def test_obeys_pytorchs_number_of_threads():
    before = torch.get_num_threads()
    try:
        for wanted in 1, 2, 1000:
            torch.set_num_threads(min(wanted, 2 * os.cpu_count()))
            check_sums(PATH, 3)
            assert numba.get_num_threads() == min(wanted, numba.config.NUMBA_NUM_THREADS)
            assert torch.get_num_threads() == min(wanted, 2 * os.cpu_count())
    finally:
        torch.set_num_threads(before)
