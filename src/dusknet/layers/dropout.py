"""[dropout]"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dusknet.formats.options import NonNegativeFloat
from dusknet.layers.base import Layer, Site


@dataclass(frozen=True, kw_only=True)
class DropoutOptions:
    probability: NonNegativeFloat = 0.2


class Dropout(Layer):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.probability = site.section.read(DropoutOptions).probability
        if self.probability >= 1:
            raise site.section.error("probability must be below 1", "probability")

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability, self.training)
