"""COCO's average precision, computed by pycocotools."""

from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.labels import Truth


class CocoAccumulator:
    def __init__(self, classes: int) -> None:
        if not find_spec("pycocotools"):
            raise DusknetError("-coco needs another package: pip install 'dusknet[coco]'")
        self._classes, self._images = classes, 0
        self._truths: list[dict[str, Any]] = []
        self._detections: list[dict[str, Any]] = []

    def add(self, boxes: Boxes, truth: Truth) -> None:
        self._images += 1
        ones = np.ones(len(truth))
        self._append(self._truths, boxes.image_size, truth[:, :4], truth[:, 4], ones)
        self._append(self._detections, boxes.image_size, boxes.boxes, boxes.classes, boxes.scores)

    def summarize(self) -> str:
        """Return the twelve lines that COCO's evaluation prints. The first is AP@[.5:.95]."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        both = COCO(), COCO()
        with redirect_stdout(StringIO()):
            for each, annotations in zip(both, (self._truths, self._detections), strict=True):
                each.dataset = {
                    "images": [{"id": number + 1} for number in range(self._images)],
                    "categories": [{"id": class_id} for class_id in range(self._classes)],
                    "annotations": annotations,
                }
                each.createIndex()
            evaluation = COCOeval(*both, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
        with redirect_stdout(StringIO()) as printed:
            evaluation.summarize()
        return printed.getvalue().rstrip()

    def _append(
        self,
        annotations: list[dict[str, Any]],
        size: tuple[int, int],
        boxes: NDArray[Any],
        classes: NDArray[Any],
        scores: NDArray[Any],
    ) -> None:
        centre, half = boxes[:, :2], boxes[:, 2:] / 2
        low, high = ((centre + sign * half).clip(0, 1) * size for sign in (-1, 1))
        pixel_boxes = np.hstack([low, high - low]).tolist()
        for box, class_id, score in zip(pixel_boxes, classes, scores, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": self._images}
            label = {"category_id": int(class_id), "score": float(score), "iscrowd": 0}
            annotations.append(ids | label | {"bbox": box, "area": box[2] * box[3]})
