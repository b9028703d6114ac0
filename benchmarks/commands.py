"""Timing `detector test` as a program: dusknet's start, and Darknet's own figure."""

import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from PIL import Image

from dusknet.formats.images import Pixels

_CACHES = "DUSKNET_CACHE", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"
_DARKNET_RUNS = 20


class DetectorTest:
    """A `detector test` command, whose files are written beside the weights."""

    def __init__(self, cfg: Path, weights: Path, classes: int, photo: Pixels, thresh: float):
        self._folder = weights.parent
        Image.fromarray(photo).save(self._folder / "photo.jpg")
        (self._folder / "obj.names").write_text("".join(f"{n}\n" for n in range(classes)))
        (self._folder / "obj.data").write_text(f"classes = {classes}\nnames = obj.names\n")
        files = "obj.data", str(cfg.resolve()), str(weights)
        self._words = "detector", "test", *files, "-dont_show", "-thresh", str(thresh)

    def time_start_up(self, device: torch.device) -> tuple[float, float]:
        """Return the seconds that dusknet takes for one photo, with cold and then warm caches."""
        command = sys.executable, "-m", "dusknet", *self._words, "-device", str(device)

        def run() -> float:
            start, environment = perf_counter(), os.environ | dict.fromkeys(_CACHES, caches)
            self._run(command, "photo.jpg\n", environment)
            return perf_counter() - start

        with TemporaryDirectory() as caches:
            return run(), run()

    def time_darknet(self, program: Path) -> float:
        """Return the median time that Darknet prints, which leaves out resizing and NMS."""
        command = str(program.resolve()), *self._words
        printed = self._run(command, "photo.jpg\n" * _DARKNET_RUNS, None)
        return median(map(float, re.findall(r"Predicted in ([\d.]+) milli", printed))) / 1000

    def _run(self, command: tuple[str, ...], typed: str, environment: dict[str, str] | None) -> str:
        done = subprocess.run(
            command, input=typed, cwd=self._folder, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
        return done.stdout
