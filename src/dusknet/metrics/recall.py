"""How many truths some proposal covers, whatever its class."""

from dataclasses import dataclass

from dusknet.formats.found import Boxes
from dusknet.formats.labels import Truth
from dusknet.metrics.overlaps import compute_ious

_COVERED_IOU = 0.5


@dataclass(frozen=True)
class Recall:
    images: int = 0
    proposals: int = 0
    truths: int = 0
    covered: int = 0
    iou_sum: float = 0.0

    def plus(self, proposals: Boxes, truth: Truth) -> "Recall":
        best = compute_ious(proposals, truth).max(0, initial=0)
        return Recall(
            self.images + 1,
            self.proposals + len(proposals),
            self.truths + len(truth),
            self.covered + int((best > _COVERED_IOU).sum()),
            self.iou_sum + float(best.sum()),
        )
