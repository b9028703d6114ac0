"""Finding small objects in a large photo, by running the detector on overlapping tiles of it."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.ops.nms import nms

Size = tuple[int, int]
Window = tuple[int, int, int, int]
"""A part of a photo: left, top, right and bottom, in pixels."""

_OVERLAP, _MIN_TILE = 0.25, 32


class TiledDetector:
    """A `Predictor` that detects in each tile of a photo and in the whole, and merges the boxes.

    `input_size` is the network's width and height, and `tile` is the side of a tile in pixels.
    """

    batch_size = 1  # A photo's tiles fill the detector's batches.

    def __init__(self, detector: Detector, input_size: Size, tile: int | None = None) -> None:
        if tile is not None and tile < _MIN_TILE:
            raise DusknetError(f"a tile must be at least {_MIN_TILE} pixels wide, not {tile}")
        self._detector = detector
        self._tile = (tile, tile) if tile else (2 * input_size[0], 2 * input_size[1])

    def predict(self, images: Sequence[Pixels], options: DetectOptions) -> list[Boxes]:
        return [self._detect(image, options) for image in images]

    def _detect(self, image: Pixels, options: DetectOptions) -> Boxes:
        height, width = image.shape[:2]
        whole = self._detector.predict([image], options)[0]
        if width <= self._tile[0] and height <= self._tile[1]:
            return whole
        spans = product(_split(width, self._tile[0]), _split(height, self._tile[1]))
        windows = [(left, top, right, bottom) for (left, right), (top, bottom) in spans]
        parts, step = [(whole.boxes, whole.scores, whole.classes)], self._detector.batch_size
        for start in range(0, len(windows), step):
            batch = windows[start : start + step]
            found = self._detector.predict([image[t:b, x:r] for x, t, r, b in batch], options)
            for (left, top, _, _), each in zip(batch, found, strict=True):
                pixels = each.boxes * (each.image_size * 2) + (left, top, 0, 0)
                parts.append(
                    ((pixels / (whole.image_size * 2)).astype("f4"), each.scores, each.classes)
                )
        boxes, scores, classes = map(np.concatenate, zip(*parts, strict=True))
        kept = nms(*map(torch.from_numpy, (boxes, scores, classes)), options.nms).numpy()
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        return Boxes(boxes[kept], scores[kept], classes[kept], kept, whole.image_size)


def _split(length: int, tile: int) -> list[tuple[int, int]]:
    """Cover a length with evenly spaced spans that overlap by at least `_OVERLAP`."""
    tile = min(tile, length)
    count = 1 + math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return [
        (start, start + tile) for start in np.linspace(0, length - tile, count, dtype=int).tolist()
    ]
