"""[region]: the head of YOLOv2."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.formats.options import Refused, Unsupported, UnsupportedInTraining
from dusknet.kernels.heads import HeadOutput
from dusknet.model.layers.base import BuildContext, LossContext, Shape
from dusknet.model.layers.class_tree import ClassTree
from dusknet.model.layers.head import Head, HeadOptions, Predictions
from dusknet.ops.grid import Grid, normalize_anchors
from dusknet.ops.losses.assign import one_hot
from dusknet.ops.losses.region import RegionRules, region_delta


@dataclass(frozen=True, kw_only=True)
class RegionOptions(HeadOptions, RegionRules):
    coords: int = 4
    softmax: bool = False
    tree: str | None = None
    """A file that defines a class hierarchy. It is supported in detection but not in training."""
    background: Unsupported[bool] = False
    map: UnsupportedInTraining[str] = ""
    classfix: UnsupportedInTraining[int] = 0


class Region(Head):
    ignored_options = ("max", "absolute", "log", "sqrt", "mask_scale")

    options: RegionOptions
    anchors: Tensor

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(RegionOptions)
        if o.coords != 4:
            raise context.section.make_error("only coords=4 is supported", "coords")
        # Only classfix=-1 affects inference: it makes Darknet drop boxes with objectness below 0.5.
        if o.classfix == -1:
            context.section.refuse("classfix", Refused.ON_LOADING)
        if o.tree:
            context.section.refuse("tree", Refused.IN_TRAINING)
        self.check_input(context, o.num)
        anchors = torch.tensor(self.read_anchors(o.num)[: o.num])
        self.register_buffer("anchors", anchors, persistent=False)
        self.tree = ClassTree(context.section, o.tree, o.classes) if o.tree else None

    def forward(self, x: Tensor) -> Tensor:
        grid = self._make_grid(x)
        return grid.from_positions(self._activate(grid.to_positions(x)))

    def decode(self, output: Tensor, input_size: tuple[int, int]) -> Predictions:
        grid = self._make_grid(output)
        positions = grid.to_positions(output)
        probabilities = self._apply_tree(positions[..., 5:])
        return Predictions(grid.decode(positions), positions[..., 4], probabilities)

    def split_output(self, output: Tensor) -> HeadOutput:
        boxes, objectness, classes = self.split_entries(output)
        classes = self._apply_tree(classes.movedim(2, -1)).movedim(-1, 2)
        return HeadOutput(boxes, objectness, classes)

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        grid = self._make_grid(x)
        outputs = self._activate(grid.to_positions(x))
        delta = region_delta(outputs, truth, grid, context.seen, self.options)
        return grid.from_positions(delta), delta.square().sum()

    def list_own_anchors(self) -> list[tuple[float, float]]:
        return self.anchors.tolist()

    def get_anchor_units(self, output: Shape, input_size: tuple[int, int]) -> tuple[int, int]:
        return output.width, output.height

    def _apply_tree(self, probabilities: Tensor) -> Tensor:
        """With a class tree, give all the probability to the most specific likely class."""
        if self.tree is None:
            return probabilities
        return one_hot(self.tree.pick_most_specific(probabilities), self.options.classes).float()

    def _make_grid(self, x: Tensor) -> Grid:
        rows, columns = x.shape[2:]  # [region] measures its anchors in grid cells.
        return Grid(rows, columns, normalize_anchors(self.anchors, (rows, columns)))

    def _activate(self, logits: Tensor) -> Tensor:
        centre, size, objectness, classes = to_full_precision(logits).tensor_split((2, 4, 5), -1)
        if self.tree is not None:
            classes = self.tree.softmax(classes)
        else:
            classes = classes.softmax(-1) if self.options.softmax else classes.sigmoid()
        return torch.cat([centre.sigmoid(), size, objectness.sigmoid(), classes], -1)
