"""A classifier's accuracy by class and by threshold, its confusion matrix, and its mistakes."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from dusknet.metrics.detection_errors import NO_CLASS, THRESHOLDS, Confusion, Integers
from dusknet.metrics.label_issues import LabelIssue

CONFIDENT_SCORE = 0.9
_MIN_TOP1 = 0.5  # A model that is mostly wrong is no evidence against the labels.


class Answer(NamedTuple):
    """A classifier's likeliest class for an image."""

    path: Path
    truth: int
    predicted: int
    """It is `NO_CLASS` for a class that the data set lacks."""
    output: int
    """The model's own id of that class."""
    score: float
    is_in_top5: bool


@dataclass
class Answers:
    """Collects each image's result."""

    names: list[str]
    rows: list[Answer] = field(default_factory=list)

    def merge(self, other: Self) -> Self:
        self.rows += other.rows
        return self

    @property
    def value(self) -> float:
        """The top-1 accuracy, by which training chooses its best weights."""
        return sum(each.predicted == each.truth for each in self.rows) / len(self.rows)

    @property
    def top5(self) -> float:
        return sum(each.is_in_top5 for each in self.rows) / len(self.rows)


class ClassificationErrors:
    def __init__(self, results: Answers, model_names: list[str]) -> None:
        self.names, self.model_names = results.names, model_names
        self.images = answers = results.rows
        self.top1, self.top5 = results.value, results.top5
        self.confusion: Confusion = Counter((each.truth, each.predicted) for each in answers)
        self.truths = Counter(each.truth for each in answers)
        self.predictions = Counter(each.predicted for each in answers)
        self.top1_by_class = {n: self.confusion[n, n] / self.truths[n] for n in sorted(self.truths)}
        wrong = (each for each in answers if each.predicted != each.truth)
        self.mistakes = sorted(wrong, key=lambda each: -each.score)

        self.answered = _count_by_threshold(answers)
        """The number of answers that score above each of `THRESHOLDS`."""
        right = self.answered - _count_by_threshold(self.mistakes)
        self.accuracy = right / self.answered.clip(min=1)

    def find_label_issues(self) -> list[LabelIssue]:
        return [
            LabelIssue(
                "wrong_class", path, self.names[truth], None, self.names[predicted], None, score
            )
            for path, truth, predicted, _, score, _ in self.mistakes
            if score > CONFIDENT_SCORE and predicted != NO_CLASS and self.top1 >= _MIN_TOP1
        ]


def _count_by_threshold(answers: list[Answer]) -> Integers:
    scores = np.sort([each.score for each in answers])
    return len(scores) - np.searchsorted(scores, THRESHOLDS, side="right")
