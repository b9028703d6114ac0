"""darknet.py's detection types, and its functions that filter, print and draw detections."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dusknet.formats.images import Pixels
from dusknet.ops.nms import nms
from dusknet.viz.fonts import split_by_font

Name = TypeVar("Name", str, bytes)
Box = tuple[float, float, float, float]
Colour = tuple[int, int, int]
_FONT_SIZE, _CAPTION_GAP = 15, 5


class BOX(NamedTuple):
    """A box, given by its centre (x, y) and its size."""

    x: float
    y: float
    w: float
    h: float


@dataclass
class Record:
    bbox: BOX
    objectness: float
    prob: NDArray[np.float32]
    """Each class's score. A score below the threshold or suppressed by NMS is 0."""

    @property
    def best_class_idx(self) -> int:
        return int(self.prob.argmax()) if self.prob.any() else -1


def do_nms_sort(dets: Sequence[Record], total: int, classes: int, thresh: float) -> None:
    """Apply NMS within each class, by setting the suppressed scores to 0."""
    if records := dets[:total]:
        scores = torch.from_numpy(np.stack([record.prob[:classes] for record in records]))
        rows, class_ids = scores.nonzero(as_tuple=True)
        kept = nms(_stack_boxes(records)[rows], scores[rows, class_ids], class_ids, thresh)
        for suppressed in {*range(len(rows))} - {*kept.tolist()}:
            records[int(rows[suppressed])].prob[int(class_ids[suppressed])] = 0


def do_nms_obj(dets: Sequence[Record], total: int, classes: int, thresh: float) -> None:
    """Apply class-agnostic NMS by objectness, by setting the suppressed scores to 0."""
    if records := dets[:total]:
        scores = torch.tensor([record.objectness for record in records])
        kept = nms(_stack_boxes(records), scores, torch.zeros(len(records)), thresh)
        for suppressed in {*range(len(records))} - {*kept.tolist()}:
            records[suppressed].objectness = records[suppressed].prob[:] = 0


def remove_negatives(
    detections: Sequence[Record], class_names: Sequence[Name], num: int
) -> list[tuple[Name, float, Box]]:
    return [
        (class_names[class_id], float(record.prob[class_id]), record.bbox[:])
        for record in detections[:num]
        for class_id in np.flatnonzero(record.prob[: len(class_names)]).tolist()
    ]


def remove_negatives_faster(
    detections: Sequence[Record], class_names: Sequence[Name], num: int
) -> list[tuple[Name, float, Box]]:
    """Like `remove_negatives`, but list only each box's best class."""
    return [
        (class_names[record.best_class_idx], float(record.prob.max()), record.bbox[:])
        for record in detections[:num]
        if record.prob.any()
    ]


def decode_detection(detections: Sequence[tuple[Any, float, Box]]) -> list[tuple[str, str, Box]]:
    """Turn each confidence into a percentage, as a string."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def bbox2points(bbox: Box) -> tuple[int, ...]:
    """Return a box's left, top, right and bottom, in whole pixels."""
    return tuple(
        round(bbox[axis] + side * bbox[2 + axis]) for side in (-0.5, 0.5) for axis in (0, 1)
    )


def class_colors(names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(random.randrange(256) for _ in "rgb") for name in names}


def draw_boxes(
    detections: Sequence[tuple[str, str | float, Box]], image: Pixels, colors: Mapping[str, Colour]
) -> Pixels:
    """Draw on `image` in place. The colours are in the order of its channels, RGB or BGR."""
    canvas = np.atleast_3d(image)[..., :3]
    for name, confidence, box in detections:
        left, top, right, bottom = bbox2points(box)
        colour = colors[name][: canvas.shape[2]]
        for y in top, bottom:
            _crop(canvas, left, y, right + 1, y + 1)[:] = colour
        for x in left, right:
            _crop(canvas, x, top, x + 1, bottom + 1)[:] = colour
        _draw_caption(canvas, f"{name} [{float(confidence):.2f}]", left, top, colour)
    return image


def print_detections(detections: Sequence[tuple[str, str, Box]], coordinates: bool = False) -> None:
    """Print the detections. As in Darknet, `left_x` and `top_y` are really the centre."""
    box_format = (
        "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})" * coordinates
    )
    lines = (f"{name}: {percent}%{box_format.format(*box)}" for name, percent, box in detections)
    print("\nObjects:", *lines, sep="\n")


def _draw_caption(canvas: Pixels, text: str, left: int, bottom: int, colour: Sequence[int]) -> None:
    top = bottom - 2 * _FONT_SIZE
    area = _crop(canvas, left, top, left + _FONT_SIZE * len(text), bottom)
    mask = Image.new("L", area.shape[1::-1])
    x, baseline = float(min(left, 0)), bottom - _CAPTION_GAP - max(top, 0)
    for run, font in split_by_font(text, _FONT_SIZE):
        ImageDraw.Draw(mask).text((x, baseline), run, 255, font, "ls")
        x += font.getlength(run)
    area[np.asarray(mask) > 64] = colour


def _crop(canvas: Pixels, left: int, top: int, right: int, bottom: int) -> Pixels:
    return canvas[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]


def _stack_boxes(records: Sequence[Record]) -> torch.Tensor:
    return torch.tensor([record.bbox for record in records])
