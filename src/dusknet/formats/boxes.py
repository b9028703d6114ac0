"""The detections in one image, stored as NumPy arrays for drawing, printing and mAP."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BoxArrays = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]
"""The `boxes`, `scores`, `classes` and `box_ids` arrays of a `Boxes`."""

_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


@dataclass(frozen=True)
class Boxes:
    """Arrays with one row for each detected (box, class) pair, sorted by descending score."""

    boxes: NDArray[np.float32]
    """Centre x, centre y, width and height, as fractions of the image. Boxes are not clipped."""
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    box_ids: NDArray[np.int64]
    """Rows that hold the same box under different classes have the same id."""
    image_size: tuple[int, int]
    """The image's width and height."""

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Boxes":
        columns = self.boxes, self.scores, self.classes, self.box_ids
        boxes, scores, classes, box_ids = (column[rows] for column in columns)
        return Boxes(boxes, scores, classes, box_ids, self.image_size)  # type: ignore[arg-type]

    def to_corners(self) -> NDArray[np.float64]:
        """Return each box's left, top, right and bottom, in pixels."""
        return self.boxes @ _TO_CORNERS * (*self.image_size, *self.image_size)

    def keep_best_classes(self) -> "Boxes":
        """If a box was detected as several classes, keep only its highest-scoring class."""
        return self.take(np.sort(np.unique(self.box_ids, return_index=True)[1]))

    def drop_hidden(self, names: list[str]) -> "Boxes":
        """Drop the classes whose names start with `dont_show`, as Darknet does."""
        hidden = np.array([name.startswith("dont_show") for name in names])
        return self.take(~hidden[self.classes])
