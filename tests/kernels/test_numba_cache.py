"""Numba's cache must not outlive any source that a kernel was compiled from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dusknet

POOLING = """
import logging, sys, torch
from dusknet.kernels.cpu.bits import pool_bits

logging.basicConfig(level=logging.INFO, stream=sys.stdout)
x, pooled = torch.ones(1, 1, 8, 8).int(), torch.zeros(1, 1, 4, 4).int()
pool_bits(x, pooled, 2, (2, 2), 0).run()
print(int(pooled.sum()))
"""


def test_a_changed_helper_reaches_the_kernels_that_inline_it(tmp_path):
    package = tmp_path / "dusknet"
    shutil.copytree(Path(dusknet.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?"))
    env = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def pool():
        """Return the sum of the output, and whether anything had to be compiled."""
        printed = subprocess.check_output([sys.executable, "-c", POOLING], env=env, text=True)
        return int(printed.split()[-1]), "compiling" in printed

    assert pool() == (16, True)
    assert pool() == (16, False)
    with (package / "kernels/cpu/jobs.py").open("a", encoding="utf-8") as helpers:
        helpers.write("\n@inlined\ndef get_chunk(items, chunk, chunks):\n    return range(0)\n")
    assert pool() == (0, True)
