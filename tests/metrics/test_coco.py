"""COCO's figures, against pycocotools."""

from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dusknet.formats.boxes import Boxes
from dusknet.metrics.coco import CocoAccumulator
from dusknet.metrics.detection_errors import DetectionErrors, Matches

CLASSES, SIDE = 4, 256


def make_image(rng, detections):
    """Put the boxes on a grid, so that overlaps and scores tie. The last class has no labels."""
    count = rng.integers(9)
    centres, sides = rng.integers(12, 20, (count, 2)) * 8, rng.choice([16, 32, 64, 96, 128], count)
    labels = np.column_stack([centres, sides, sides, rng.integers(CLASSES - 1, size=count)])
    rows = np.vstack([labels, [128, 128, 40, 40, 3]])[rng.integers(count + 1, size=detections)]
    rows[:, :4] += rng.integers(-2, 3, (detections, 4)) * 2
    scores = np.sort(rng.integers(1, 50, detections))[::-1] / 64
    return labels, rng.random(count) < 0.2, rows, scores


def index(annotations, images):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": class_id} for class_id in range(CLASSES)],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def annotate(image, row, **more):
    x, y, w, h, class_id = row.tolist()
    box = {"bbox": [x - w / 2, y - h / 2, w, h], "area": w * h}
    return {"image_id": image, "category_id": class_id} | box | more


@pytest.mark.parametrize("seed", range(3))
def test_every_figure_equals_that_of_pycocotools(seed, capsys):
    rng, counts = np.random.default_rng(seed), [0, 1, 500, *[12] * 12]
    halves, truths, found = [CocoAccumulator(CLASSES), CocoAccumulator(CLASSES)], [], []
    for image, count in enumerate(counts):
        labels, is_crowd, rows, scores = make_image(rng, count)
        truth = (labels / [SIDE, SIDE, SIDE, SIDE, 1]).astype(np.float32)
        boxes = Boxes(rows[:, :4] / SIDE, scores, rows[:, 4], np.arange(count), (SIDE, SIDE))
        halves[image > 7].add(boxes, truth[~is_crowd], truth[is_crowd])
        truths += [annotate(image, row, iscrowd=0) for row in labels[~is_crowd]]
        truths += [annotate(image, row, iscrowd=1) for row in labels[is_crowd]]
        found += [annotate(image, row, score=s) for row, s in zip(rows, scores, strict=True)]
    report = halves[0].merge(halves[1]).report()

    wanted = COCOeval(index(truths, len(counts)), index(found, len(counts)), "bbox")
    wanted.evaluate()
    wanted.accumulate()
    capsys.readouterr()
    wanted.summarize()
    assert report.summarize() == capsys.readouterr().out.rstrip()
    assert report.ap > 0.05 and [report.ap, report.ap50] == pytest.approx(wanted.stats[:2])
    sizes = dict(zip(["small", "medium", "large"], wanted.stats[3:6], strict=True))
    assert report.ap_by_size == pytest.approx(sizes)
    curves = wanted.eval["precision"][0, :, :, 0, -1].T
    assert np.nan_to_num(report.curves, nan=-1) == pytest.approx(curves)
    precision = wanted.eval["precision"][..., -1].mean(1).transpose(2, 0, 1)
    assert np.nan_to_num(report.precision, nan=-1) == pytest.approx(precision)
    recall = wanted.eval["recall"].transpose(3, 2, 0, 1)
    assert np.nan_to_num(report.recall, nan=-1) == pytest.approx(recall)


@pytest.mark.parametrize("seed", range(3))
def test_f1_at_every_threshold_follows_the_matches_of_pycocotools(seed):
    """One image has more than COCO's 100 detections of a class, and they all count."""
    rng, counts = np.random.default_rng(seed), [0, 1, 300, *[4] * 30]
    matches, truths, found = Matches(CLASSES), [], []
    for image, count in enumerate(counts):
        labels, is_crowd, rows, scores = make_image(rng, count)
        truth = (labels / [SIDE, SIDE, SIDE, SIDE, 1]).astype(np.float32)
        boxes = Boxes(rows[:, :4] / SIDE, scores, rows[:, 4], np.arange(count), (SIDE, SIDE))
        matches.add(Path(str(image)), boxes, truth[~is_crowd], truth[is_crowd])
        truths += [annotate(image, row, iscrowd=0) for row in labels[~is_crowd]]
        truths += [annotate(image, row, iscrowd=1) for row in labels[is_crowd]]
        found += [annotate(image, row, score=s) for row, s in zip(rows, scores, strict=True)]
    errors = DetectionErrors(matches.images, list("abcd"), matches.coco.report())

    wanted = COCOeval(index(truths, len(counts)), index(found, len(counts)), "bbox")
    wanted.params.maxDets, wanted.params.areaRng = [1000], [[0, 1e10]]
    wanted.evaluate()
    counted = [
        (score, match > 0)
        for each in filter(None, wanted.evalImgs)
        for score, match, ignored in zip(
            each["dtScores"], each["dtMatches"][0], each["dtIgnore"][0], strict=True
        )
        if not ignored
    ]
    labelled, f1 = sum(not each["iscrowd"] for each in truths), {}
    for thresh in np.arange(1, 100) / 100:
        hits = [is_true for score, is_true in counted if score > thresh]
        f1[thresh] = 2 * sum(hits) / (len(hits) + labelled)
    assert errors.curves.f1 == pytest.approx([*f1.values()])
    assert 0.1 < errors.f1 == f1[errors.best_thresh] == max(f1.values())

    hits = [is_true for score, is_true in counted if score > errors.best_thresh]
    cells = errors.confusion.items()
    assert sum(n for (truth, predicted), n in cells if truth == predicted) == sum(hits)
    assert sum(n for (truth, _), n in cells if truth >= 0) == labelled
    assert sum(n for (_, predicted), n in cells if predicted >= 0) == len(hits)
