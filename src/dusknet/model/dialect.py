"""The dialects: defaults and rules that differ between AlexeyAB's and pjreddie's Darknet.

Wherever else the forks differ, dusknet has one behaviour, listed in docs/coming-from-darknet.md.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dusknet.errors import DusknetError
from dusknet.formats.cfg import Section


@dataclass(frozen=True)
class Dialect:
    name: str
    iou_normalizer: float
    """The default weight of a [yolo] layer's box delta."""
    ignore_needs_class: bool
    """Whether `ignore_thresh` applies only to predictions with a class score above 0.25."""
    colliding_boxes_add: bool
    """Whether to sum the box deltas of truths that share an anchor, instead of keeping the last."""
    dropout: float
    """The default probability of a [dropout] layer."""
    letter_box: bool
    """Whether detection letterboxes images by default, which keeps their aspect ratio."""
    detection_thresh: float
    """The default score threshold of `detector test`."""
    valid_thresh: float
    valid_nms: float
    assumed: bool = False
    """Whether this dialect is a fallback, used because neither the user nor the cfg chose one."""


ALEXEYAB = Dialect(
    "alexeyab",
    iou_normalizer=0.75,
    ignore_needs_class=True,
    colliding_boxes_add=True,
    dropout=0.2,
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
    dropout=0.5,
    letter_box=True,
    detection_thresh=0.5,
    valid_thresh=0.005,
    valid_nms=0.45,
)

# The sections, and the options (written "section option"), that only one fork reads.
_ONLY_PJREDDIE = {
    *("deconv", "deconvolutional", "l2norm", "logistic"),
    *("gru tanh", "crnn hidden_filters", "crnn output_filters"),
}
_ONLY_ALEXEYAB = {
    *("contrastive", "conv_lstm", "Gaussian_yolo", "implicit", "local_avg", "local_avgpool"),
    *("reorg3d", "sam", "scale_channels", "crnn hidden", "crnn output", "route groups"),
    *("yolo iou_loss", "yolo iou_normalizer", "yolo scale_x_y"),
}


def choose_dialect(name: str | None, sections: Iterable[Section]) -> Dialect:
    """Return the named dialect. With no name, infer one from the cfg, defaulting to AlexeyAB's."""
    if name is None:
        used = {f"{s.name} {key}".strip() for s in sections for key in ("", *s.values)}
        if used & _ONLY_ALEXEYAB:
            return ALEXEYAB
        return PJREDDIE if used & _ONLY_PJREDDIE else replace(ALEXEYAB, assumed=True)
    for dialect in (ALEXEYAB, PJREDDIE):
        if name == dialect.name:
            return dialect
    raise DusknetError(f"the dialect must be alexeyab or pjreddie, not {name!r}")
