"""Run another benchmark with every library limited to AVX2. This needs x86 Linux and `cc`."""

import os
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs=REMAINDER, help="its name and its arguments")


def measure(benchmark: list[str]) -> None:
    """ONNX Runtime has no setting for its instructions, so AVX-512 is hidden from the process."""
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), f"{folder}/hide_avx512.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        command = sys.executable, "-m", "benchmarks", *benchmark
        raise SystemExit(subprocess.call(command, env=os.environ | {"LD_PRELOAD": library}))
