"""[logistic]: a sigmoid, and its cross-entropy loss."""

import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.model.layers.base import LossContext, LossLayer


class Logistic(LossLayer):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        logits, truth = to_full_precision(x), self.reshape_truth(x, truth)
        cost = F.binary_cross_entropy_with_logits(logits, truth, reduction="sum")
        return truth - logits.sigmoid(), cost
