"""A classifier's top-1 and top-k accuracy."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Accuracy:
    k: int
    images: int = 0
    first: int = 0
    """How many images had their class as the best guess."""
    among_k: int = 0

    def plus(self, guesses: list[int], truth: int) -> Self:
        """`guesses` are the k best, in order."""
        return replace(
            self,
            images=self.images + 1,
            first=self.first + (guesses[0] == truth),
            among_k=self.among_k + (truth in guesses),
        )

    def merge(self, other: Self) -> Self:
        counts = self.images + other.images, self.first + other.first, self.among_k + other.among_k
        return type(self)(self.k, *counts)

    @property
    def value(self) -> float:
        """The top-1 accuracy, by which training chooses its best weights."""
        return self.first / self.images

    @property
    def by_k(self) -> dict[int, float]:
        """The top-1 accuracy, and the top-k accuracy if k is more than 1."""
        return {1: self.value, self.k: self.among_k / self.images}
