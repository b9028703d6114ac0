"""Watch the memory of `dusknet predict` while it tracks and counts through a very long video."""

import subprocess
import sys
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep

import numpy as np
import psutil
import torch

from dusknet import Network
from dusknet.formats.video import VideoWriter

_SIDE, _MIB = 64, 2**20
_CFG = f"""[net]
width={_SIDE}
height={_SIDE}
channels=3
[convolutional]
filters=7
size=3
stride=32
activation=linear
[yolo]
anchors=16,16
num=1
classes=2
"""
_FLAGS = "-thresh 0.2 -line 32,0,32,64 -out out -json found.json -csv found.csv"
_SAMPLE_SECONDS, _PARTS = 0.2, 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--flags", default=_FLAGS, help="those of predict; it must write found.csv")


def measure(frames: int, flags: str) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.cfg").write_text(_CFG)
        torch.manual_seed(0)
        Network.from_cfg(folder / "net.cfg").save_weights(folder / "net.weights")
        pictures = np.random.default_rng(0).integers(256, size=(97, 2, 2, 3), dtype=np.uint8)
        pictures = pictures.repeat(_SIDE // 2, 1).repeat(_SIDE // 2, 2)
        for clip, count in ("short.mp4", 200), ("long.mp4", frames):
            with VideoWriter(folder / clip) as writer:
                for number in range(count):
                    writer.write(pictures[number // 10 % len(pictures)])
            samples = _watch(folder, clip, flags)  # The short clip fills the kernel caches.
        rows = len((folder / "found.csv").read_bytes().splitlines()) - 1
    peaks = ", ".join(f"{max(part) / _MIB:.1f}" for part in np.array_split(samples, _PARTS))
    print(f"{frames:,} frames, {rows:,} boxes. Peak resident MiB in each fifth of the run: {peaks}")


def _watch(folder: Path, clip: str, flags: str) -> list[int]:
    """Run the command, and return samples of its resident memory."""
    words = f"-m dusknet predict net.cfg net.weights {clip} {flags}".split()
    samples = []
    with subprocess.Popen([sys.executable, *words], cwd=folder) as command:
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                samples.append(psutil.Process(command.pid).memory_info().rss)
            sleep(_SAMPLE_SECONDS)
    if command.returncode:
        raise SystemExit("dusknet predict failed")
    return samples
