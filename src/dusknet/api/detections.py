"""What `Model.detect` returns."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from io import BytesIO
from typing import overload

from PIL import Image

from dusknet.drawing.boxes import draw_detections
from dusknet.errors import StrPath
from dusknet.formats.found import Found
from dusknet.formats.images import Pixels, write_image


@dataclass(frozen=True)
class Detection:
    name: str
    class_id: int
    confidence: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom in the image's pixels. As in Darknet, it may stick out."""


class Detections(Sequence[Detection]):
    """The objects in one image, most confident first."""

    def __init__(self, pixels: Pixels, found: Found, names: list[str]) -> None:
        self._pixels, self._found, self._names = pixels, found, names
        kinds, scores = found.classes.tolist(), found.scores.tolist()
        boxes = zip(*found.corners().T.tolist(), strict=True)
        self._items = list(map(Detection, [names[kind] for kind in kinds], kinds, scores, boxes))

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
        """A copy of the image with the boxes drawn on it."""
        return draw_detections(self._pixels, self._found.shown(self._names), self._names)

    def save(self, path: StrPath) -> None:
        """Write `plot()` to an image file."""
        write_image(path, self.plot())

    def to_json(self) -> str:
        """A list of objects with the fields of `Detection`."""
        return json.dumps([asdict(detection) for detection in self], ensure_ascii=False)

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.plot().save(png, "PNG")
        return png.getvalue()
