"""What each class is taken for."""

import numpy as np

from dusknet.formats.found import Boxes
from dusknet.formats.labels import Truth
from dusknet.metrics.average_precision import MapOptions
from dusknet.metrics.overlaps import compute_ious


class Confusion:
    def __init__(self, classes: int, options: MapOptions) -> None:
        self._options = options
        self.counts = np.zeros((classes + 1, classes + 1), np.int64)
        """True class by detected class. The last of each is nothing."""

    def add(self, found: Boxes, truth: Truth) -> None:
        """Best first, each confident box takes the free truth of any class that fits best."""
        boxes = found.take(found.scores > self._options.thresh).best_class_of_each_box()
        kinds, free = truth[:, 4].astype(np.int64), np.ones(len(truth), np.bool_)
        for kind, fits in zip(boxes.classes, compute_ious(boxes, truth), strict=True):
            if (fits * free).max(initial=0) > self._options.iou_thresh:
                free[taken := (fits * free).argmax()] = False
                self.counts[kinds[taken], kind] += 1
            else:
                self.counts[-1, kind] += 1
        np.add.at(self.counts[:, -1], kinds[free], 1)
