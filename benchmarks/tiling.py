"""Compare the AP50 of images one by one with that of large mosaics of them, tiled and not."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

import dusknet
from dusknet.api.model import Model
from dusknet.formats.images import Pixels, read_image
from dusknet.formats.labels import Truth
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.tiling import TiledDetector
from dusknet.metrics.detection import MapAccumulator, MapOptions
from dusknet.project.dataset import read_dataset

Labelled = tuple[Pixels, Truth]
_MAX_GAP, _LOWEST_SCORE = 40, 0.005


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="labelled images, with the model's classes")
    parser.add_argument("model", type=Path, help="a model file or a cfg")
    parser.add_argument("weights", type=Path, nargs="?")
    parser.add_argument("--side", type=int, default=4000, help="a mosaic's width and height")
    parser.add_argument("--tile", type=int, help="by default, the network's input size")
    parser.add_argument("--seed", type=int, default=0)


def measure(
    data: Path, model: Path, weights: Path | None, side: int, tile: int | None, seed: int
) -> None:
    loaded = dusknet.load(model, weights)
    dataset = read_dataset(data, "detector", loaded.names, valid_only=True)
    images = [(read_image(path), dataset.labels[path]) for path in dataset.valid]
    mosaics = list(make_mosaics(images, side, seed))
    settings = loaded.engine.net.settings
    tiled = TiledDetector(loaded.detector, (settings.width, settings.height), tile)
    alone, f1 = score(loaded, loaded.detector, images)
    print(f"{len(images)} images, one by one: AP50 {alone:.3f}, F1 {f1:.3f}")
    for name, predictor in ("untiled", loaded.detector), ("tiled", tiled):
        ap50, f1 = score(loaded, predictor, mosaics)
        print(f"{len(mosaics)} mosaics, {name}: AP50 {ap50:.3f} ({ap50 / alone:.0%}), F1 {f1:.3f}")
    start = perf_counter()
    tiled.predict([mosaics[0][0]], DetectOptions(loaded.thresh, loaded.nms))
    print(f"One mosaic, tiled, at the model's threshold: {perf_counter() - start:.2f} s")


def score(
    model: Model, predictor: Detector | TiledDetector, images: list[Labelled]
) -> tuple[float, float]:
    """Return AP50 over the classes that have labels, and F1 at the model's threshold.

    All detections count. COCO's limit of 100 for each class is too low for a mosaic.
    """
    matches = MapAccumulator(model.names, MapOptions(model.thresh, points=101))
    for pixels, truth in images:
        (boxes,) = predictor.predict([pixels], DetectOptions(_LOWEST_SCORE, model.nms))
        matches.add(boxes, truth, difficult=truth[:0])
    report = matches.report()
    labelled = np.unique(np.concatenate([truth[:, 4] for _, truth in images])).astype(int)
    true, false = sum(report.true_positives), sum(report.false_positives)
    ap50 = np.array(report.average_precisions)[labelled].mean()
    return ap50, 2 * true / (true + false + report.truths)


def make_mosaics(images: list[Labelled], side: int, seed: int) -> Iterator[Labelled]:
    """Lay the images out in rows, unscaled. Random order and gaps keep them off any grid."""
    rng = np.random.default_rng(seed)
    waiting = [images[index] for index in rng.permutation(len(images))]
    while waiting:
        mosaic, truths = np.full((side, side, 3), 128, np.uint8), []
        x = y = bottom = 0
        while waiting:
            pixels, truth = waiting[-1]
            height, width = pixels.shape[:2]
            gap_x, gap_y = rng.integers(_MAX_GAP, size=2)
            if x + gap_x + width > side:
                x, y = 0, bottom
            left, top = x + gap_x, y + gap_y
            if top + height > side:
                break
            mosaic[top : top + height, left : left + width] = pixels
            boxes = (truth[:, :4] * (width, height, width, height) + (left, top, 0, 0)) / side
            truths.append(np.column_stack([boxes, truth[:, 4]]).astype(truth.dtype))
            x, bottom = left + width, max(bottom, top + height)
            waiting.pop()
        yield mosaic, np.concatenate(truths)
