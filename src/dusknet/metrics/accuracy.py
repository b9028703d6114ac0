"""A classifier's top-1 and top-k accuracy."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Accuracy:
    k: int
    images: int = 0
    top_1_hits: int = 0
    top_k_hits: int = 0

    def accumulate(self, top_classes: list[int], truth: int) -> Self:
        """Return the counts with one image added. `top_classes` is its top k, best first."""
        return self.merge(type(self)(self.k, 1, top_classes[0] == truth, truth in top_classes))

    def merge(self, other: Self) -> Self:
        top_1, top_k = self.top_1_hits + other.top_1_hits, self.top_k_hits + other.top_k_hits
        return type(self)(self.k, self.images + other.images, top_1, top_k)

    @property
    def value(self) -> float:
        """The top-1 accuracy, by which training chooses its best weights."""
        return self.top_1_hits / self.images

    @property
    def by_k(self) -> dict[int, float]:
        return {1: self.value, self.k: self.top_k_hits / self.images}
