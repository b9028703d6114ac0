"""Reports of made-up detections, with no network behind them."""

from pathlib import Path

import numpy as np
from PIL import Image

from dusknet.api.evaluate import make_detector_report
from dusknet.formats.boxes import Boxes
from dusknet.metrics.detection_errors import Matches


def make_report(names, images, size=(200, 100)):
    """`images` has each path's (labels, detections), and a black picture is saved for each.

    A label is (class, left, top, right, bottom) in pixels, and a detection adds its score.
    """
    matches = Matches(len(names))
    for path, (labels, detections) in images.items():
        Image.new("RGB", size).save(path, "PNG")
        labels = np.reshape(labels, (-1, 5))
        found = np.reshape(sorted(detections, key=lambda row: -row[5]), (-1, 6))
        columns = found[:, 5].astype(np.float32), found[:, 0].astype(int), np.arange(len(found))
        truth = np.column_stack([_to_centres(labels, size), labels[:, 0]]).astype(np.float32)
        matches.add(Path(path), Boxes(_to_centres(found, size), *columns, size), truth)
    return make_detector_report(matches, names)


def make_right_images(count, score=0.9):
    """Return images in which one object, of class 0 or 1, is labelled and found exactly."""
    boxes = [(n % 2, 10, 10, 50, 50) for n in range(count)]
    return {f"right{n}.png": ([box], [(*box, score)]) for n, box in enumerate(boxes)}


def _to_centres(rows, size):
    low, high = rows[:, 1:3] / size, rows[:, 3:5] / size
    return np.hstack([(low + high) / 2, high - low])
