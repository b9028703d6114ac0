"""What a classifier's report shows. templates/classifier.html has its words and layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dusknet.metrics.classification_errors import CONFIDENT_SCORE, ClassificationErrors
from dusknet.metrics.detection_errors import THRESHOLDS
from dusknet.metrics.label_issues import LabelIssue
from dusknet.viz.report.page import MAX_CLASS_ROWS, Series, Subject, render, tabulate_confusion
from dusknet.viz.report.pictures import Crop, encode_crops

_MISTAKES_SHOWN, _SIDE, _ISSUES_LISTED = 24, 320, 200
_HIGH_ACCURACY = 0.95
_ENOUGH_TO_JUDGE = 20  # The accuracy of fewer answers is mostly chance.


class ClassRow(NamedTuple):
    name: str
    truths: int
    top1: float
    precision: float | None


def render_classifier_report(
    subjects: Sequence[Subject[ClassificationErrors]], issues: list[LabelIssue]
) -> bytes:
    """The mistakes shown and `issues` are the first subject's."""
    models = [subject.errors for subject in subjects]
    mistakes = models[0].mistakes[:_MISTAKES_SHOWN]
    sources = encode_crops([Crop(answer.path, _SIDE) for answer in mistakes])
    classes = [*map(_tabulate_classes, models)]
    return render(
        "classifier.html",
        subjects=subjects,
        models=models,
        limits={"confident": CONFIDENT_SCORE, "accuracy": _HIGH_ACCURACY},
        thresholds=THRESHOLDS,
        choices=[*map(_choose_threshold, models)],
        lines=_plot_accuracy(models),
        ranked=sorted(classes[0].values(), key=lambda row: row.top1)[:MAX_CLASS_ROWS],
        classes=classes,
        matrices=[tabulate_confusion(x.confusion, x.names, "not in the data") for x in models],
        mistakes=[*zip(mistakes, sources, strict=True)],
        other_answers={answer.path: answer for model in models[1:] for answer in model.images},
        issue_count=len(issues),
        issues=issues[:_ISSUES_LISTED],
    )


def _choose_threshold(errors: ClassificationErrors) -> int | None:
    """Return the index of the lowest threshold above which the answers are highly accurate."""
    suits = (errors.accuracy >= _HIGH_ACCURACY) & (errors.answered >= _ENOUGH_TO_JUDGE)
    return int(np.argmax(suits)) if suits.any() else None


def _plot_accuracy(models: list[ClassificationErrors]) -> list[Series]:
    lines = []
    for letter, errors in zip("AB", models, strict=False):
        whose, style = f" of {letter}" if len(models) > 1 else "", f"model-{letter}"
        answers, share = errors.answered > 0, errors.answered / len(errors.images)
        lines += [
            Series(f"Accuracy{whose}", style, THRESHOLDS[answers], errors.accuracy[answers]),
            Series(f"Coverage{whose}", f"dashed {style}", THRESHOLDS, share),
        ]
    return lines


def _tabulate_classes(errors: ClassificationErrors) -> dict[str, ClassRow]:
    rows = {}
    for n, top1 in errors.top1_by_class.items():
        predictions = errors.predictions[n]
        precision = errors.confusion[n, n] / predictions if predictions else None
        rows[errors.names[n]] = ClassRow(errors.names[n], errors.truths[n], top1, precision)
    return rows
