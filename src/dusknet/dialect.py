"""Where Darknet's two forks read the same files differently and a user may need either reading.

Every other disagreement has one answer for both, listed in docs/coming-from-darknet.md.
"""

from dataclasses import dataclass

from dusknet.errors import DusknetError


@dataclass(frozen=True)
class Dialect:
    name: str
    iou_normalizer: float
    """The default weight of a [yolo] layer's box delta."""
    ignore_needs_class: bool
    """Whether `ignore_thresh` spares only predictions that are confident of some class."""
    colliding_boxes_add: bool
    """Whether truths that share an anchor add their box deltas; otherwise the last one wins."""
    letter_box: bool
    """Whether detection keeps an image's aspect ratio without being asked to."""
    detection_thresh: float
    """The default score threshold of `detector test`."""
    valid_thresh: float
    valid_nms: float


ALEXEYAB = Dialect(
    "alexeyab",
    iou_normalizer=0.75,
    ignore_needs_class=True,
    colliding_boxes_add=True,
    letter_box=False,
    detection_thresh=0.25,
    valid_thresh=0.001,
    valid_nms=0.6,
)
PJREDDIE = Dialect(
    "pjreddie",
    iou_normalizer=1.0,
    ignore_needs_class=False,
    colliding_boxes_add=False,
    letter_box=True,
    detection_thresh=0.5,
    valid_thresh=0.005,
    valid_nms=0.45,
)


def choose_dialect(name: str | None) -> Dialect:
    for dialect in (ALEXEYAB, PJREDDIE):
        if name in (None, dialect.name):
            return dialect
    raise DusknetError(f"the dialect must be alexeyab or pjreddie, not {name!r}")
