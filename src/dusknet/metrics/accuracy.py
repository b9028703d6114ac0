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
        return self.among_k / self.images
