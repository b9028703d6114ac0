"""`HeadOutput`, which describes any detection head's output to the kernel that decodes it."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class SizeFormula(IntEnum):
    """How a head's output t gives a box's side, as a multiple of the anchor's or the image's."""

    EXPONENTIAL = 0  # exp(t)
    NEW_COORDS = 1  # (2t) ** 2
    SQUARE = 2  # t ** 2
    LINEAR = 3  # t


class HeadOutput(NamedTuple):
    """Views of a head's activated output, each of shape (N, anchors, entries, rows, columns).

    Their strides are arbitrary, so that one kernel can read the layout of every kind of head.
    """

    boxes: Tensor
    """The centre's x and y within its cell, and then the outputs for the width and the height."""
    objectness: Tensor
    classes: Tensor
    size_formula: SizeFormula = SizeFormula.EXPONENTIAL
    deviations: Tensor | None = None
    """The uncertainties of the four box entries. Scores are multiplied by 1 minus their mean."""
