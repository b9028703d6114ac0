"""[Gaussian_yolo]: a [yolo] head that also predicts an uncertainty for each of x, y, w and h."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from dusknet.formats.options import UnsupportedInTraining
from dusknet.kernels.heads import HeadOutput
from dusknet.model.layers.base import BuildContext, LossContext
from dusknet.model.layers.head import Predictions
from dusknet.model.layers.yolo import Yolo
from dusknet.ops.losses.gaussian import gaussian_delta, split_deviations

# Darknet reads these options only in [yolo], so they have no effect in [Gaussian_yolo].
_NOT_SUPPORTED = "new_coords", "focal_loss"


@dataclass(frozen=True, kw_only=True)
class GaussianOptions:
    uc_normalizer: float = 1.0
    """The weight of the uncertainties' deltas."""
    yolo_point: Literal["center"] = "center"
    objectness_smooth: UnsupportedInTraining[bool] = False


class GaussianYolo(Yolo):
    box_entries = 8  # Each of x, y, w and h is followed by its standard deviation.
    supports_new_coords = False

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if self.task_aligned:
            raise context.section.make_error("assigner=task_aligned needs [yolo]", "assigner")
        self.uc_normalizer = context.section.read(GaussianOptions).uc_normalizer
        for key in _NOT_SUPPORTED:
            if getattr(self.options, key):
                context.section.warn(f"the option {key} is not supported and has no effect", key)
        self.rules = replace(
            self.rules,
            new_coords=False,
            focal_loss=False,
            objectness_smooth=False,
            average_boxes=True,
        )

    def decode(self, output: Tensor, input_size: tuple[int, int]) -> Predictions:
        grid = self._make_grid(output, input_size)
        positions, deviations = split_deviations(grid.to_positions(output))
        certainty = 1 - deviations.mean(-1, keepdim=True)
        probabilities = positions[..., 5:] * certainty
        return Predictions(grid.decode(positions), positions[..., 4], probabilities)

    def split_output(self, output: Tensor) -> HeadOutput:
        box, objectness, classes = self.split_entries(output)
        return HeadOutput(box[:, :, ::2], objectness, classes, deviations=box[:, :, 1::2])

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        grid, matches = self._make_grid(x, context.input_size), self._match_anchors(truth, context)
        delta = gaussian_delta(
            x, truth, matches, grid, self.class_weights, self.rules, self.uc_normalizer
        )
        return delta * self.options.delta_normalizer, delta.square().sum()
