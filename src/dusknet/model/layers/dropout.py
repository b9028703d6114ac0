"""[dropout]: sets a random selection of its input values to zero in training."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegativeFloat, UnsupportedInTraining
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class DropoutOptions:
    probability: NonNegativeFloat = 0.2
    """The default is 0.5 in pjreddie's dialect."""
    dropblock: UnsupportedInTraining[bool] = False


class Dropout(Layer):
    ignored_options = ("dropblock_size_rel", "dropblock_size_abs")  # Only `dropblock` uses them.

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        options = context.section.read(DropoutOptions, probability=context.dialect.dropout)
        self.probability = options.probability
        if self.probability >= 1:
            raise context.section.make_error("probability must be below 1", "probability")

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability, self.training)
