"""Time the whole of `dusknet train DATA`, and score its model with pycocotools."""

import io
import resource
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter

from PIL import Image, ImageOps

from dusknet import Model, load
from dusknet.data.datasets import NO_BOXES
from dusknet.project.dataset import Dataset, read_dataset

_LOWEST_SCORE = 0.001
_KIB_PER_GIB = 2**20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="SEED")
    parser.add_argument("--data", type=Path, required=True, help="it needs a validation split")
    parser.add_argument("--flags", nargs=REMAINDER, default=[], help="the rest goes to `train`")


def measure(data: Path, seeds: list[int], flags: list[str]) -> None:
    """The caches are left as they are, so run this twice for a time with warm ones."""
    if not (dataset := read_dataset(data)).valid:
        raise SystemExit(f"{data} has no validation split")
    results = []
    for seed in seeds:
        with TemporaryDirectory() as out:
            command = sys.executable, "-m", "dusknet", "train", str(data), "-out", out
            start = perf_counter()
            subprocess.run([*command, "-seed", str(seed), *flags], stdout=sys.stderr, check=True)
            seconds = perf_counter() - start
            model = load(Path(out, "model.safetensors"))
        score = _score_detector if dataset.task == "detector" else _score_classifier
        results.append(score(model, dataset) | {"seconds": seconds})
        print(f"seed {seed}: {_describe(results[-1])}", flush=True)
    print(f"mean: {_describe({key: mean(each[key] for each in results) for key in results[0]})}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / _KIB_PER_GIB
    print(f"peak host memory: {peak:.2f} GiB")


def _score_detector(model: Model, dataset: Dataset) -> dict[str, float]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truths: list[dict[str, object]] = []
    detections = []
    for image_id, image in enumerate(dataset.valid):
        with Image.open(image) as stored:
            width, height = size = ImageOps.exif_transpose(stored).size
        rows = [(0, row) for row in dataset.labels[image].tolist()]
        rows += [(1, row) for row in dataset.ignored.get(image, NO_BOXES).tolist()]
        for is_crowd, (x, y, w, h, class_id) in rows:
            left, top = (x - w / 2) * width, (y - h / 2) * height
            corners = left, top, left + w * width, top + h * height
            record = _make_record(image_id, int(class_id), corners, size)
            truths.append(record | {"id": len(truths) + 1, "iscrowd": is_crowd})
        for found in model.detect(image, _LOWEST_SCORE):
            record = _make_record(image_id, dataset.names.index(found.name), found.box, size)
            detections.append(record | {"score": found.confidence})

    with redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image_id} for image_id in range(len(dataset.valid))],
            "categories": [{"id": class_id} for class_id in range(len(dataset.names))],
            "annotations": truths,
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"AP": 100 * evaluation.stats[0], "AP50": 100 * evaluation.stats[1]}


def _make_record(
    image_id: int, class_id: int, corners: tuple[float, ...], size: tuple[int, int]
) -> dict[str, object]:
    """Return COCO's record of a box, clipped to the image."""
    left, top, right, bottom = (
        min(max(value, 0), limit) for value, limit in zip(corners, size * 2, strict=True)
    )
    box = [left, top, right - left, bottom - top]
    return {"image_id": image_id, "category_id": class_id, "bbox": box, "area": box[2] * box[3]}


def _score_classifier(model: Model, dataset: Dataset) -> dict[str, float]:
    likeliest = (best.name for (best,) in model.classify(tuple(dataset.valid), top=1))
    wanted = (dataset.names[dataset.classes[image]] for image in dataset.valid)
    return {"top-1": 100 * mean(a == b for a, b in zip(likeliest, wanted, strict=True))}


def _describe(result: dict[str, float]) -> str:
    return ", ".join(f"{value:.1f} {name}" for name, value in result.items())
