"""Time the whole `detector train` command from random weights, and score what it learns."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter

from torch import Tensor

from dusknet import Network
from dusknet.cli.project import open_project
from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.metrics.average_precision import MapOptions
from dusknet.tasks.detector.finding import Detector
from dusknet.tasks.detector.scoring import ValidationSet

_IOUS = 0.5, 0.75


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--map", action="store_true", help="train with -map")


def measure(data: Path, cfg: Path, seeds: list[int], map: bool) -> None:
    """The first seed starts with empty kernel caches, and the others find them warm."""
    data, cfg = data.resolve(), cfg.resolve()
    scores: list[list[float]] = []
    command = [sys.executable, "-m", "dusknet", "detector", "train", str(data), str(cfg)]
    with TemporaryDirectory() as folder:
        caches = "DUSKNET_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "MPLCONFIGDIR"
        env = os.environ | {name: str(Path(folder, name)) for name in caches}
        for seed in seeds:
            flags = ["-seed", str(seed), *["-map"] * map]
            start = perf_counter()
            log = subprocess.check_output(command + flags, cwd=folder, env=env, text=True)
            seconds = perf_counter() - start
            warmth = "warm" if scores else "cold"
            weights = Path(folder, re.findall("Saving weights to (.*_final.weights)", log)[-1])
            scores.append(_score(data, cfg, weights))
            print(f"seed {seed}, {warmth}: {seconds:.1f} s, {_describe(scores[-1])}", flush=True)
    print(f"mean: {_describe([mean(column) for column in zip(*scores, strict=True)])}")


class _AsInTraining(Engine):
    def __call__(self, x: Tensor) -> list[Tensor]:
        return [output.float() for output in self.net(x.to(self.dtype))]


def _score(data: Path, cfg: Path, weights: Path) -> list[float]:
    project = open_project(str(data), str(cfg), str(weights))
    images = ValidationSet(project.data, project.names)
    if "xnor" in cfg.read_text():
        net = Network.from_cfg(cfg)
        net.load_weights(weights)
        unpacked = images.mean_average_precision(
            Detector(_AsInTraining(net, Target.chosen())), MapOptions()
        )
        print(f"by the training-time forward: {_describe([unpacked.value])}")
    options = (MapOptions(iou_thresh=iou) for iou in _IOUS)
    return [images.mean_average_precision(project.detector, each).value for each in options]


def _describe(scores: list[float]) -> str:
    return ", ".join(f"mAP@{iou} {score:.2%}" for iou, score in zip(_IOUS, scores, strict=False))
