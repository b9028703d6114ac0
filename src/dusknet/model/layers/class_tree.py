"""A hierarchy of classes, in which a softmax runs over each set of siblings."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from dusknet.formats.cfg import Section
from dusknet.formats.lists import read_tree
from dusknet.model.layers.base import MASKED

TREE_THRESHOLD = 0.5


class ClassTree(nn.Module):
    parent: Tensor
    family: Tensor
    depth: Tensor

    def __init__(self, section: Section, written: str, classes: int) -> None:
        super().__init__()
        parents = read_tree(section.file(written), classes)
        families = list(accumulate(a != b for a, b in zip([-1, *parents], parents, strict=False)))
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        self.levels = max(depths)
        for name, values in ("parent", parents), ("family", families), ("depth", depths):
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def softmax(self, logits: Tensor) -> Tensor:
        """Each class's probability given its parent, along the last axis."""
        family = self.family.expand_as(logits)
        peak = torch.zeros_like(logits).scatter_reduce(
            -1, family, logits, "amax", include_self=False
        )
        weights = (logits - peak.gather(-1, family)).exp()
        return weights / torch.zeros_like(logits).scatter_add(-1, family, weights).gather(
            -1, family
        )

    def most_specific(self, conditional: Tensor) -> Tensor:
        """The deepest class that is more likely than the threshold, or else the likeliest root."""
        absolute = self.absolute(conditional)
        return (absolute + (absolute > TREE_THRESHOLD) * self.depth).argmax(-1)

    def absolute(self, conditional: Tensor) -> Tensor:
        absolute = conditional
        for _ in range(self.levels):
            absolute = conditional * torch.where(self.parent < 0, 1, absolute[..., self.parent])
        return absolute

    def conditional_truth(self, truth: Tensor) -> Tensor:
        """A class implies its ancestors, and says nothing of the families off that path."""
        implied, parent = truth, self.parent.clamp(min=0)
        for _ in range(self.levels):
            implied = truth.index_add(-1, parent, implied * (self.parent >= 0))
        totals = torch.zeros_like(truth).index_add(-1, self.family, implied)[..., self.family]
        return torch.where(totals > 0, implied / totals, MASKED)
