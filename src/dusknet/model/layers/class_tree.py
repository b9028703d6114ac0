"""A hierarchy of classes, in which a softmax runs over each set of siblings."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from dusknet.formats.cfg import Section
from dusknet.formats.lists import parse_tree
from dusknet.model.layers.base import MASKED

TREE_THRESHOLD = 0.5


class ClassTree(nn.Module):
    parent: Tensor
    group: Tensor  # The index of each class's group of siblings.
    depth: Tensor

    def __init__(self, section: Section, filename: str, classes: int) -> None:
        super().__init__()
        text, path = section.read_tree(filename)
        self.filename, self.text = filename, text  # A model file stores these.
        parents = parse_tree(text, path, classes)
        groups = list(accumulate(a != b for a, b in zip([-1, *parents], parents, strict=False)))
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        self.levels = max(depths)
        for name, values in ("parent", parents), ("group", groups), ("depth", depths):
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def softmax(self, logits: Tensor) -> Tensor:
        """Return each class's probability given its parent, along the last axis."""
        group, zeros = self.group.expand_as(logits), torch.zeros_like(logits)
        peak = zeros.scatter_reduce(-1, group, logits, "amax", include_self=False)
        weights = (logits - peak.gather(-1, group)).exp()
        return weights / torch.zeros_like(logits).scatter_add(-1, group, weights).gather(-1, group)

    def pick_most_specific(self, conditional: Tensor) -> Tensor:
        """Return the deepest class above `TREE_THRESHOLD`, or the likeliest root if none is."""
        absolute = self.to_absolute(conditional)
        return (absolute + (absolute > TREE_THRESHOLD) * self.depth).argmax(-1)

    def to_absolute(self, conditional: Tensor) -> Tensor:
        absolute = conditional
        for _ in range(self.levels):
            absolute = conditional * torch.where(self.parent < 0, 1, absolute[..., self.parent])
        return absolute

    def to_conditional_truth(self, truth: Tensor) -> Tensor:
        """Mark the ancestors of true classes as true. Sibling groups with none become MASKED."""
        implied, parent = truth, self.parent.clamp(min=0)
        for _ in range(self.levels):
            implied = truth.index_add(-1, parent, implied * (self.parent >= 0))
        totals = torch.zeros_like(truth).index_add(-1, self.group, implied)[..., self.group]
        return torch.where(totals > 0, implied / totals, MASKED)
