"""[yolo]: the head of YOLOv3 and later versions."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

from dusknet.formats.options import NonNegative, PositiveFloat, UnsupportedInTraining
from dusknet.kernels.heads import HeadOutput, SizeFormula
from dusknet.model.layers.base import BuildContext, LossContext
from dusknet.model.layers.head import Head, HeadOptions, Predictions
from dusknet.ops.activations import activate_head
from dusknet.ops.boxes import shape_similarity
from dusknet.ops.grid import Grid, normalize_anchors
from dusknet.ops.losses.task_aligned import HeadLogits, TaskAlignedRules
from dusknet.ops.losses.yolo import YoloRules, yolo_delta

IouKind = Literal["iou", "giou", "diou", "ciou"]


@dataclass(frozen=True, kw_only=True)
class YoloOptions(HeadOptions):
    mask: tuple[NonNegative, ...] = ()
    """The indices of the anchors that this layer predicts from. The default is all of them."""
    scale_x_y: float = 1.0
    new_coords: bool = False
    assigner: Literal["darknet", "task_aligned"] = "darknet"
    """`task_aligned` replaces Darknet's loss. See [Training](training.md#the-task-aligned-loss)."""
    ignore_thresh: float = 0.5
    truth_thresh: float = 1.0
    iou_thresh: float = 1.0
    """A truth is assigned to every anchor whose shape IoU exceeds this, and to its best anchor."""
    iou_thresh_kind: IouKind = "iou"
    iou_loss: Literal["mse", IouKind] = "mse"
    iou_normalizer: float | None = None
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    """The weight of the class deltas. It has no effect without `counters_per_class`."""
    delta_normalizer: float = 1.0
    max_delta: PositiveFloat = 3e38
    label_smooth_eps: float = 0.0
    counters_per_class: tuple[NonNegative, ...] = ()
    objectness_smooth: bool = False
    focal_loss: bool = False
    show_details: bool = True
    """If 0, the reported cost is always the sum of squared deltas. The gradient is the same."""
    map: UnsupportedInTraining[str] = ""


# The task-aligned loss has no counterpart of these options.
_DARKNET_LOSS_ONLY = (
    *("new_coords", "ignore_thresh", "truth_thresh", "iou_thresh", "obj_normalizer"),
    *("delta_normalizer", "max_delta", "label_smooth_eps", "counters_per_class"),
    *("objectness_smooth", "focal_loss"),
)


class Yolo(Head):
    ignored_options = ("max",)  # Darknet's `max` limits an image's boxes. dusknet uses all.
    supports_new_coords = True

    options: YoloOptions
    anchors: Tensor
    mask: Tensor
    class_weights: Tensor
    sigmoid_mask: Tensor | None
    gain: Tensor | None
    offset: Tensor

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(YoloOptions)
        mask = o.mask or range(o.num)
        self.check_input(context, len(mask))
        anchors = self.read_anchors(max(mask) + 1)
        if max(mask) >= len(anchors):
            cause = f"mask must pick anchors from 0 to {len(anchors) - 1}"
            raise context.section.make_error(cause, "mask")
        self.register_buffer("anchors", torch.tensor(anchors), persistent=False)
        self.register_buffer("mask", torch.tensor(mask), persistent=False)
        self.register_buffer("class_weights", self._weigh_classes(), persistent=False)

        entry = torch.arange(context.input.channels // len(mask)).tile(len(mask))[:, None, None]
        x, y, w, h = (entry == index for index in range(0, self.box_entries, self.box_entries // 4))
        gain = torch.where(x | y, o.scale_x_y, 1.0)
        sigmoid_mask = None if o.new_coords and self.supports_new_coords else ~(w | h)
        self.register_buffer("sigmoid_mask", sigmoid_mask, persistent=False)
        self.register_buffer("gain", None if o.scale_x_y == 1 else gain, persistent=False)
        self.register_buffer("offset", (1 - gain) / 2, persistent=False)

        dialect = context.dialect
        iou_normalizer = dialect.iou_normalizer if o.iou_normalizer is None else o.iou_normalizer
        derived = {
            "iou_normalizer": iou_normalizer,
            "cls_normalizer": o.cls_normalizer if o.counters_per_class else 1.0,
            "ignore_needs_class": dialect.ignore_needs_class,
            "colliding_boxes_add": dialect.colliding_boxes_add,
            "average_boxes": o.iou_thresh < 1,
        }
        given: dict[str, Any] = vars(o) | derived
        self.rules = YoloRules(**{rule.name: given[rule.name] for rule in fields(YoloRules)})
        is_aligned = o.assigner == "task_aligned"
        self.task_aligned = context.section.read(TaskAlignedRules) if is_aligned else None

    def forward(self, x: Tensor) -> Tensor:
        return activate_head(x, self.sigmoid_mask, self.gain, self.offset)

    def decode(self, output: Tensor, input_size: tuple[int, int]) -> Predictions:
        grid = self._make_grid(output, input_size)
        positions = grid.to_positions(output)
        boxes = grid.decode(positions, self.options.new_coords)
        return Predictions(boxes, positions[..., 4], positions[..., 5:])

    def split_output(self, output: Tensor) -> HeadOutput:
        boxes, objectness, classes = self.split_entries(output)
        formula = SizeFormula.NEW_COORDS if self.options.new_coords else SizeFormula.EXPONENTIAL
        return HeadOutput(boxes, objectness, classes, formula)

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        grid, matches = self._make_grid(x, context.input_size), self._match_anchors(truth, context)
        delta, sums = yolo_delta(x, truth, matches, grid, self.class_weights, self.rules)
        factor = self.options.delta_normalizer
        return delta if factor == 1 else delta * factor, self._compute_cost(sums)

    def to_head_logits(self, x: Tensor, context: LossContext) -> HeadLogits:
        return HeadLogits(x, self._make_grid(x, context.input_size), self.options.scale_x_y)

    def check_trainable(self, subdivisions: int) -> None:
        super().check_trainable(subdivisions)
        for key in _DARKNET_LOSS_ONLY if self.task_aligned else ():
            if getattr(self.options, key) != getattr(YoloOptions, key):
                cause = f"{key} does not apply with assigner=task_aligned; remove it"
                raise self.section.make_error(cause, key)

    def list_own_anchors(self) -> list[tuple[float, float]]:
        # Index on the CPU, because loading PyTorch's GPU kernel for it would slow start-up.
        return self.anchors.cpu()[self.mask.cpu()].tolist()

    def _make_grid(self, x: Tensor, input_size: tuple[int, int]) -> Grid:
        return Grid(x.shape[2], x.shape[3], normalize_anchors(self.anchors, input_size)[self.mask])

    def _match_anchors(self, truth: Tensor, context: LossContext) -> Tensor:
        """Return (N, truths, this head's anchors) booleans, true where a truth is assigned."""
        o, size = self.options, truth[:, :, None, 2:4]
        anchors = normalize_anchors(self.anchors, context.input_size)
        # The best anchor is chosen among all `num` anchors, so it may belong to another head.
        matches = shape_similarity(anchors[: o.num], size).argmax(-1, keepdim=True) == self.mask
        if o.iou_thresh < 1:
            matches |= shape_similarity(anchors[self.mask], size, o.iou_thresh_kind) > o.iou_thresh
        return matches

    def _compute_cost(self, sums: Tensor) -> Tensor:
        box_squares, other_squares, iou_loss, assignments = sums
        rules = self.rules
        if rules.iou_loss == "mse" or not self.options.show_details:
            return box_squares + other_squares
        mean_iou_loss = iou_loss / assignments.clamp(min=1)
        return rules.obj_normalizer * other_squares + rules.iou_normalizer * mean_iou_loss

    def _weigh_classes(self) -> Tensor:
        """Weight each class by the inverse of its count in `counters_per_class`."""
        o = self.options
        counters = torch.tensor(o.counters_per_class or [1] * o.classes).clamp(min=1)
        if len(counters) != o.classes:
            cause = f"counters_per_class has {len(counters)} numbers, but classes={o.classes}"
            raise self.section.make_error(cause, "counters_per_class")
        weights = counters.max() / counters
        return weights.clamp(max=o.max_delta) if o.counters_per_class else weights
