"""[detection]: the head of YOLOv1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.formats.options import UnsupportedInTraining
from dusknet.kernels.heads import HeadOutput, SizeFormula
from dusknet.model.layers.base import BuildContext, LossContext
from dusknet.model.layers.head import Head, HeadOptions, Predictions
from dusknet.ops.losses.detection import Cells, DetectionRules, detection_delta


@dataclass(frozen=True, kw_only=True)
class DetectionOptions(DetectionRules, HeadOptions):
    coords: int = 4
    softmax: bool = False
    random: UnsupportedInTraining[float] = 0


class Detection(Head):
    ignored_options = ("max", "reorg")

    options: DetectionOptions

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(DetectionOptions)
        if o.coords != 4:
            raise context.section.make_error("only coords=4 is supported", "coords")
        if o.forced and o.num < 2:
            raise context.section.make_error("forced=1 needs num=2", "forced")
        if (needed := o.side**2 * (o.classes + 5 * o.num)) != math.prod(context.input):
            rule = f"side={o.side} squared x (classes={o.classes} + 5 x num={o.num})"
            raise context.section.make_error(
                f"needs {needed} inputs, {rule}, but gets {context.input}"
            )

    def forward(self, x: Tensor) -> Tensor:
        cells = self._split_cells(to_full_precision(x))
        if self.options.softmax:
            cells = cells._replace(classes=cells.classes.softmax(-1))
        return cells.flatten()

    def decode(self, output: Tensor, input_size: tuple[int, int]) -> Predictions:
        o, cells = self.options, self._split_cells(output)
        cell = torch.arange(o.side**2, device=output.device)[:, None]
        corner = torch.stack([cell % o.side, cell // o.side], -1)
        centre, size = cells.boxes.split(2, -1)
        boxes = torch.cat([(corner + centre) / o.side, size.square() if o.sqrt else size], -1)
        probabilities = cells.classes.repeat_interleave(o.num, 1)
        return Predictions(boxes.flatten(1, 2), cells.objectness.flatten(1), probabilities)

    def split_output(self, output: Tensor) -> HeadOutput:
        o, cells = self.options, self._split_cells(output)
        shared_classes = cells.classes[:, :, None].expand(-1, -1, o.num, -1)
        boxes, objectness, classes = (
            part.movedim(1, -1).unflatten(-1, (o.side, o.side))
            for part in (cells.boxes, cells.objectness[..., None], shared_classes)
        )
        formula = SizeFormula.SQUARE if o.sqrt else SizeFormula.LINEAR
        return HeadOutput(boxes, objectness, classes, formula)

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        delta = detection_delta(self._split_cells(self.forward(x)), truth, self.options).flatten()
        return delta.view(x.shape), delta.square().sum()

    def _split_cells(self, x: Tensor) -> Cells:
        return Cells.of(x.flatten(1), self.options.side**2, self.options.num)
