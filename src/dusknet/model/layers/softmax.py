"""[softmax]: class probabilities, and their cross-entropy loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.formats.options import Positive, PositiveFloat, Unsupported
from dusknet.model.layers.base import MASKED, BuildContext, LossContext, LossLayer
from dusknet.model.layers.class_tree import ClassTree


@dataclass(frozen=True, kw_only=True)
class SoftmaxOptions:
    groups: Positive = 1
    temperature: PositiveFloat = 1.0
    tree: str | None = None
    noloss: bool = False
    spatial: Unsupported[bool] = False


class Softmax(LossLayer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(SoftmaxOptions)
        inputs = math.prod(context.input)
        if inputs % o.groups:
            raise context.section.make_error(f"groups must divide the {inputs} inputs", "groups")
        self.tree = ClassTree(context.section, o.tree, inputs) if o.tree else None

    def forward(self, x: Tensor) -> Tensor:
        logits = to_full_precision(x).flatten(1) / self.options.temperature
        if self.tree is not None:
            return self.tree.softmax(logits)
        groups = self.options.groups
        return logits.unflatten(1, (groups, logits.shape[1] // groups)).softmax(2).flatten(1)

    def delta(self, x: Tensor, truth: Tensor, context: LossContext) -> tuple[Tensor, Tensor]:
        if self.options.noloss:
            return torch.zeros_like(x), truth.new_zeros(())
        probabilities, truth = self.forward(x), self.reshape_truth(x, truth).flatten(1)
        cost = torch.where(truth > 0, -probabilities.clamp(min=1e-38).log(), 0).sum()
        return torch.where(truth == MASKED, 0, truth - probabilities).view(x.shape), cost
