"""Time the whole training command from random weights, and score what it learns."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.packed import AsInTraining
from dusknet import Network, load
from dusknet.data.datasets import read_classified_images
from dusknet.formats.datafile import DataFile
from dusknet.inference.classifier import crop_centre
from dusknet.metrics.detection import MapOptions
from dusknet.tasks.classifier import accumulate_accuracy
from dusknet.tasks.detector import ValidationSet

_IOUS = 0.5, 0.75


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--map", action="store_true", help="train with -map or -topk")


def measure(data: Path, cfg: Path, seeds: list[int], map: bool) -> None:
    """The first seed starts with empty kernel caches, and the others find them warm."""
    data, cfg = data.resolve(), cfg.resolve()
    scores: list[dict[str, float]] = []
    detects = bool(Network.from_cfg(cfg).heads)
    task, score = ("detector", _score_detector) if detects else ("classifier", _score_classifier)
    command = [sys.executable, "-m", "dusknet", task, "train", str(data), str(cfg)]
    with TemporaryDirectory() as folder:
        caches = "DUSKNET_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "MPLCONFIGDIR"
        env = os.environ | {name: str(Path(folder, name)) for name in caches}
        for seed in seeds:
            flags = ["-seed", str(seed), *["-map" if detects else "-topk"] * map]
            start = perf_counter()
            log = subprocess.check_output(command + flags, cwd=folder, env=env, text=True)
            seconds = perf_counter() - start
            warmth = "warm" if scores else "cold"
            weights = Path(folder, re.findall("Saving weights to (.*_final.weights)", log)[-1])
            scores.append(score(data, cfg, weights))
            print(f"seed {seed}, {warmth}: {seconds:.1f} s, {_describe(scores[-1])}", flush=True)
    print(f"mean: {_describe({key: mean(each[key] for each in scores) for key in scores[0]})}")


def _score_detector(data: Path, cfg: Path, weights: Path) -> dict[str, float]:
    model = load(cfg, weights, data)
    score = ValidationSet(DataFile(data), model.names).compute_map
    scores = {
        f"mAP@{iou}": score(model.detector, MapOptions(iou_thresh=iou)).value for iou in _IOUS
    }
    if "xnor" in cfg.read_text():
        unpacked = AsInTraining(model.engine)
        scores["mAP@0.5 by the training-time forward"] = score(unpacked, MapOptions()).value
    return scores


def _score_classifier(data: Path, cfg: Path, weights: Path) -> dict[str, float]:
    model = load(cfg, weights, data)
    images = read_classified_images(DataFile(data).find_valid_list(), model.names)
    *_, accuracy = accumulate_accuracy(model.classifier, images, 1, crop_centre)
    return {"top-1": accuracy.value}


def _describe(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {score:.2%}" for name, score in scores.items())
