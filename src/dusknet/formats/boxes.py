"""The detections in one image, stored as NumPy arrays for drawing, printing and mAP."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BoxArrays = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]
"""The `boxes`, `scores`, `classes` and `box_ids` arrays of a `Boxes`."""

_THINNEST_LABEL = 1e-4  # Label files may have four decimals, so a thinner box would round to 0.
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

    def to_truth(self) -> NDArray[np.float32]:
        """Return the rows of a label file: each box once, clipped to the image, and its class."""
        best = self.keep_best_classes()
        low, high = np.hsplit((best.boxes @ _TO_CORNERS).clip(0, 1), 2)
        truth = np.column_stack([(low + high) / 2, high - low, best.classes]).astype(np.float32)
        return truth[(truth[:, 2:4] >= _THINNEST_LABEL).all(1)]

    def keep_best_classes(self) -> "Boxes":
        """If a box was detected as several classes, keep only its highest-scoring class."""
        return self.take(np.sort(np.unique(self.box_ids, return_index=True)[1]))

    def drop_hidden(self, names: list[str]) -> "Boxes":
        return self.take(self.find_shown(names))

    def find_shown(self, names: list[str]) -> NDArray[np.bool_]:
        """Return a mask without the classes whose names start with `dont_show`, as in Darknet."""
        return np.array([not names[i].startswith("dont_show") for i in self.classes.tolist()], bool)
