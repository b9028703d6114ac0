"""The results that `Model.detect` returns."""

import json
import stat
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import Self, overload

from PIL import Image

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels, read_image, write_image
from dusknet.viz.draw import draw_detections


@dataclass(frozen=True)
class Detection:
    name: str
    class_id: int
    confidence: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom in the image's pixels. They may lie outside the image."""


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
            cause = "has been changed or removed since detect() read it, so it cannot be plotted"
            raise DusknetError(cause, self.path)
        return read_image(self.path)


class Detections(Sequence[Detection]):
    """The objects in one image, most confident first."""

    def __init__(self, image: ImageFile | Pixels, boxes: Boxes, names: list[str]) -> None:
        self._image, self._boxes, self._names = image, boxes, names
        ids, scores = boxes.classes.tolist(), boxes.scores.tolist()
        corners = zip(*boxes.to_corners().T.tolist(), strict=True)
        self._items = list(map(Detection, [names[i] for i in ids], ids, scores, corners))

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice) -> list[Detection]: ...
    def __getitem__(self, index: int | slice) -> Detection | list[Detection]:
        return self._items[index]

    def __repr__(self) -> str:
        return f"Detections({self._items})"

    def plot(self) -> Image.Image:
        """Return a copy of the image with its boxes drawn. If it came from a file, reread it."""
        pixels = self._image.read() if isinstance(self._image, ImageFile) else self._image
        return draw_detections(pixels, self._boxes.drop_hidden(self._names), self._names)

    def save(self, path: StrPath) -> None:
        write_image(path, self.plot())

    def to_json(self) -> str:
        """Return a JSON list of objects that have the fields of `Detection`."""
        return json.dumps([asdict(detection) for detection in self], ensure_ascii=False)

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.plot().save(png, "PNG")
        return png.getvalue()
