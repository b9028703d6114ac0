"""The results that `Model.detect`, `Model.classify` and `Model.stream` return."""

import json
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels, read_image, write_image
from dusknet.formats.labels import Truth
from dusknet.viz.draw import draw_caption_on, draw_counting_line_on, draw_on
from dusknet.viz.fonts import replace_undrawable

Integers = NDArray[np.int64]
Rows = slice | Sequence[int] | NDArray[np.integer[Any]] | NDArray[np.bool_]
Crossings = dict[str, dict[str, int]]
"""The numbers of objects that have crossed a line, by class name and then direction."""

_BOX_DECIMALS, _SCORE_DECIMALS, _TIME_DECIMALS = 2, 6, 6


@dataclass(frozen=True)
class Detection:
    name: str
    class_id: int
    confidence: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom in the image's pixels. They may lie outside the image."""
    track_id: int | None = None


@dataclass(frozen=True)
class Classification:
    name: str
    class_id: int
    confidence: float


@dataclass(frozen=True)
class ImageFile:
    """An image file that `plot` reads again, so that a result need not keep the pixels."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def find(cls, path: StrPath) -> Self | None:
        """Return an `ImageFile` for `path`, or None if it is missing or not a regular file."""
        try:
            status = (real_path := Path(path).resolve()).stat()
        except (OSError, ValueError, RuntimeError):  # A loop of links raises RuntimeError.
            return None
        is_regular = stat.S_ISREG(status.st_mode)
        return cls(real_path, status.st_size, status.st_mtime_ns) if is_regular else None

    def read(self) -> Pixels:
        if self.find(self.path) != self:
            cause = "has been changed or removed since the model read it, so it cannot be plotted"
            raise DusknetError(cause, self.path)
        return read_image(self.path)


class Origin(NamedTuple):
    """The image that a result is about, and where that came from."""

    image: ImageFile | Pixels
    size: tuple[int, int]
    source: str | None = None
    frame: int | None = None
    time: float | None = None


class LineCounts(NamedTuple):
    line: Sequence[float]
    by_class_id: dict[int, dict[str, int]]


class Result(ABC):
    """What a model found in one photo or frame."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        _, self.image_size, self.source, self.frame, self.time = origin

    @abstractmethod
    def draw_on(self, pixels: Pixels) -> None:
        """Draw the result in place, on an RGB array of the image's size."""

    @abstractmethod
    def to_label(self) -> Truth | int | None:
        """Return the result as a label to train on: boxes, or a class id if there is one."""

    def plot(self) -> Image.Image:
        """Return a copy of the image with the result drawn. If it came from a file, reread it."""
        image = self._origin.image
        self.draw_on(pixels := np.array(image.read() if isinstance(image, ImageFile) else image))
        return Image.fromarray(pixels)

    def save(self, path: StrPath) -> None:
        write_image(path, self.plot())

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `predict -json` writes. It holds only JSON's types."""
        time = None if self.time is None else round(self.time, _TIME_DECIMALS)
        where = {"source": self.source, "frame": self.frame, "time": time}
        return where | {"width": self.image_size[0], "height": self.image_size[1]}

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.plot().save(png, "PNG")
        return png.getvalue()


class Detections(Result, Sequence[Detection]):
    """The objects in one image, most confident first, as arrays with a row for each."""

    def __init__(
        self,
        origin: Origin,
        found: Boxes,
        names: list[str],
        track_ids: Integers | None = None,
        counts: LineCounts | None = None,
    ) -> None:
        super().__init__(origin)
        self._found, self._names, self._counts = found, names, counts
        self.scores, self.class_ids, self.track_ids = found.scores, found.classes, track_ids

    @cached_property
    def boxes(self) -> NDArray[np.float64]:
        """Each box's left, top, right and bottom, in pixels."""
        return self._found.to_corners()

    @property
    def crossings(self) -> Crossings | None:
        """The crossings of the line up to this frame, or None if no line was given."""
        if self._counts is None:
            return None
        crossings: Crossings = {}
        for class_id, counts in sorted(self._counts.by_class_id.items()):
            same_name = crossings.get(self._names[class_id], {})
            crossings[self._names[class_id]] = {
                k: n + same_name.get(k, 0) for k, n in counts.items()
            }
        return crossings

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: Rows) -> "Detections": ...
    def __getitem__(self, index: int | Rows) -> "Detection | Detections":
        if isinstance(index, int | np.integer):
            return self._items[index]
        rows = np.arange(len(self))[index]
        if rows.ndim != 1:
            raise IndexError("Detections take a number, a slice, or a mask or list of one axis")
        return self._take(rows)

    def __repr__(self) -> str:
        return f"Detections({self._items})"

    def draw_on(self, pixels: Pixels) -> None:
        shown = self._take(self._found.find_shown(self._names))
        draw_on(pixels, shown._found, self._names, shown.track_ids)
        if self._counts:
            draw_counting_line_on(pixels, *self._counts, self._names)

    def to_label(self) -> Truth:
        return self._found.drop_hidden(self._names).to_truth()

    def to_dict(self) -> dict[str, Any]:
        scores = self.scores.astype(np.float64).round(_SCORE_DECIMALS)
        detections = self._describe(scores, self.boxes.round(_BOX_DECIMALS))
        counted = {} if self._counts is None else {"crossings": self.crossings}
        return super().to_dict() | {"detections": detections} | counted

    def to_json(self) -> str:
        """Return a JSON list of objects that have the fields of `Detection`."""
        return json.dumps(self._describe(self.scores, self.boxes), ensure_ascii=False)

    @cached_property
    def _items(self) -> list[Detection]:
        rows = self._describe(self.scores, self.boxes)
        for row in rows:
            row["box"] = tuple(row["box"])
        return [Detection(**row) for row in rows]

    def _take(self, rows: NDArray[Any]) -> "Detections":
        track_ids = None if self.track_ids is None else self.track_ids[rows]
        return Detections(
            self._origin, self._found.take(rows), self._names, track_ids, self._counts
        )

    def _describe(self, scores: NDArray[Any], boxes: NDArray[Any]) -> list[dict[str, Any]]:
        columns = self.class_ids.tolist(), scores.tolist(), boxes.tolist()
        rows = [
            {"name": self._names[class_id], "class_id": class_id, "confidence": score, "box": box}
            for class_id, score, box in zip(*columns, strict=True)
        ]
        if self.track_ids is not None:
            for row, track_id in zip(rows, self.track_ids.tolist(), strict=True):
                row["track_id"] = track_id
        return rows


class Classifications(Result, Sequence[Classification]):
    """The likeliest classes of one image, best first."""

    def __init__(self, origin: Origin, best: list[Classification]) -> None:
        super().__init__(origin)
        self._items = best

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Classification: ...
    @overload
    def __getitem__(self, index: slice) -> "Classifications": ...
    def __getitem__(self, index: int | slice) -> "Classification | Classifications":
        if isinstance(index, slice):
            return Classifications(self._origin, self._items[index])
        return self._items[index]

    def __repr__(self) -> str:
        return f"Classifications({self._items})"

    def draw_on(self, pixels: Pixels) -> None:
        lines = [f"{replace_undrawable(x.name, x.class_id)} {x.confidence:.0%}" for x in self[:1]]
        draw_caption_on(pixels, lines)

    def to_label(self) -> int | None:
        return self[0].class_id if self else None

    def to_dict(self) -> dict[str, Any]:
        classes = [vars(x) | {"confidence": round(x.confidence, _SCORE_DECIMALS)} for x in self]
        return super().to_dict() | {"classes": classes}
