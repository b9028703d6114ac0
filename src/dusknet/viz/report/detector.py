"""What a detector's report shows. templates/detector.html has its words and layout."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple, get_args

import numpy as np

from dusknet.metrics.coco import MAX_DETECTIONS
from dusknet.metrics.detection_errors import (
    MIN_F1,
    MIN_TRUTHS,
    THRESHOLDS,
    DetectionErrors,
    Outcome,
    find_rows,
)
from dusknet.metrics.label_issues import Kind, LabelIssue, choose_confident_score
from dusknet.viz.report.page import MAX_CLASS_ROWS, Series, Subject, render, tabulate_confusion
from dusknet.viz.report.pictures import (
    Crop,
    Mark,
    Overlay,
    Window,
    encode_crops,
    frame_close_up,
    frame_whole,
    lay_out,
)

_WORST_IMAGES, _WORST_SIDE = 8, 640
_CLOSE_UPS, _CLOSE_UP_SIDE, _ISSUES_LISTED = 12, 360, 200
_CLASS_CURVES = 7
_HIGH_PRECISION, _SHARE_OF_RECALL = 0.9, 0.9
_ENOUGH_TO_JUDGE = 5  # A class with fewer truths is not singled out as the weakest.
_RECALLS = np.linspace(0, 1, 101)


class ClassRow(NamedTuple):
    name: str
    truths: int
    ap: float
    ap50: float
    precision: float | None
    recall: float
    best_thresh: float | None


class Panel(NamedTuple):
    """One model's detections in an image."""

    overlay: Overlay
    correct: int
    false: int
    missed: int


def render_detector_report(
    subjects: Sequence[Subject[DetectionErrors]], issues: list[LabelIssue]
) -> bytes:
    """The worst images and `issues` are the first subject's."""
    models = [subject.errors for subject in subjects]
    first = models[0]
    counts = first.count_errors_by_image()
    worst = [n for n in np.argsort(-counts, kind="stable")[:_WORST_IMAGES].tolist() if counts[n]]
    wholes = [frame_whole(first.images[n].boxes.image_size) for n in worst]
    close_ups, sizes = _choose_close_ups(issues), {x.path: x.boxes.image_size for x in first.images}
    marks = [*map(_mark_issue, close_ups)]
    squares = [frame_close_up(sizes[x.image], m) for x, m in zip(close_ups, marks, strict=True)]
    sources = encode_crops(
        [Crop(first.images[n].path, _WORST_SIDE, w) for n, w in zip(worst, wholes, strict=True)]
        + [Crop(x.image, _CLOSE_UP_SIDE, w) for x, w in zip(close_ups, squares, strict=True)]
    )
    classes = [*map(_tabulate_classes, models)]
    ranked = sorted(classes[0].values(), key=lambda row: row.ap50)
    return render(
        "detector.html",
        subjects=subjects,
        models=models,
        limits={
            "truths": MIN_TRUTHS,
            "f1": MIN_F1,
            "confident": choose_confident_score(first),
            "detections": MAX_DETECTIONS,
        },
        thresholds=THRESHOLDS,
        choices=[*map(_choose_thresholds, models)],
        f1_lines=_plot_f1(models),
        precision_lines=_plot_precision(models),
        outcomes=[*map(_count_outcomes, models)],
        ranked=ranked[:MAX_CLASS_ROWS],
        weakest=[row for row in ranked if row.truths >= _ENOUGH_TO_JUDGE],
        classes=classes,
        matrices=[tabulate_confusion(each.confusion, each.names, "background") for each in models],
        worst=[
            (first.images[n].path, source, *_lay_out_image(models, n, window))
            for n, window, source in zip(worst, wholes, sources, strict=False)
        ],
        issue_counts=Counter(issue.kind for issue in issues),
        close_ups=[
            *zip(close_ups, sources[len(worst) :], map(lay_out, marks, squares), strict=True)
        ],
        issues=issues[:_ISSUES_LISTED],
    )


def _choose_thresholds(errors: DetectionErrors) -> dict[str, int]:
    """Return the index of the best threshold, and of a lower and a higher one if they help."""
    if errors.best_thresh is None:
        return {}
    curves, best = errors.curves, errors.thresh_index
    lenient = int(np.flatnonzero(curves.recall >= _SHARE_OF_RECALL * curves.recall[0])[-1])
    strict = int(np.argmax(curves.precision >= _HIGH_PRECISION))
    lower = {"Fewer misses": lenient} if lenient < best else {}
    higher = {"Fewer false positives": strict} if strict > best else {}
    return {**lower, "Best F1": best, **higher}


def _plot_f1(models: list[DetectionErrors]) -> list[Series]:
    if len(models) > 1:
        pairs = zip("AB", models, strict=True)
        return [Series(f"F1 of {n}", f"model-{n}", THRESHOLDS, x.curves.f1) for n, x in pairs]
    curves = models[0].curves
    detects = curves.detected > 0  # Without a detection there is no precision.
    return [
        Series("F1", "model-A", THRESHOLDS, curves.f1),
        Series("Precision", "thin hue-0", THRESHOLDS[detects], curves.precision[detects]),
        Series("Recall", "thin hue-1", THRESHOLDS, curves.recall),
    ]


def _plot_precision(models: list[DetectionErrors]) -> list[Series]:
    """Return each model's mean curve, and for a single model those of its commonest classes."""
    means = [np.nanmean(each.coco.curves, 0) for each in models]
    if len(models) > 1:
        return [Series(n, f"model-{n}", _RECALLS, y) for n, y in zip("AB", means, strict=True)]
    coco, names = models[0].coco, models[0].names
    labelled = np.argsort(-coco.truths[0], kind="stable")[: np.count_nonzero(coco.truths[0])]
    shown = enumerate(labelled[:_CLASS_CURVES] if len(labelled) > 1 else [])
    lines = [Series(names[n], f"thin hue-{hue}", _RECALLS, coco.curves[n]) for hue, n in shown]
    return [Series("All classes", "model-A", _RECALLS, means[0]), *lines]


def _count_outcomes(errors: DetectionErrors) -> dict[str, int]:
    counts = np.bincount(errors.outcomes, minlength=len(Outcome)).tolist()
    by_name = {outcome.name.lower(): counts[outcome] for outcome in Outcome}
    false = sum(counts) - counts[Outcome.TRUE] - counts[Outcome.UNCOUNTED]
    return by_name | {"false": false, "missed": int(errors.is_missed.sum())}


def _tabulate_classes(errors: DetectionErrors) -> dict[str, ClassRow]:
    rows, at = {}, errors.thresh_index
    columns = errors.curves_by_class, errors.coco.ap_by_class, errors.coco.ap50_by_class
    for name, curves, ap, ap50 in zip(errors.names, *columns, strict=True):
        if curves.truths:
            precision = curves.precision[at] if curves.detected[at] else None
            figures = ap, ap50, precision, curves.recall[at], curves.best_thresh
            rows[name] = ClassRow(name, curves.truths, *figures)
    return rows


def _lay_out_image(
    models: list[DetectionErrors], image: int, window: Window
) -> tuple[Overlay, list[Panel | None]]:
    """Return the first model's truths, and each model's panel, or None if it lacks the image."""
    first, path = models[0], models[0].images[image].path
    own = find_rows(first.truths, image)
    truths = [
        Mark(row["corners"], "missed" if is_missed else "correct", first.names[row["class_id"]])
        for row, is_missed in zip(first.truths[own], first.is_missed[own], strict=True)
    ]
    numbers = ({each.path: n for n, each in enumerate(model.images)}.get(path) for model in models)
    pairs = zip(models, numbers, strict=True)
    panels = [None if n is None else _lay_out_detections(model, n, window) for model, n in pairs]
    return _lay_out_errors_first(truths, window), panels


def _lay_out_detections(errors: DetectionErrors, image: int, window: Window) -> Panel:
    own, marks = find_rows(errors.detections, image), []
    for row, outcome in zip(errors.detections[own], errors.outcomes[own], strict=True):
        if outcome != Outcome.UNCOUNTED:
            style = "correct" if outcome == Outcome.TRUE else "false"
            marks.append(Mark(row["corners"], style, errors.names[row["class_id"]], row["score"]))
    correct = sum(mark.style == "correct" for mark in marks)
    missed = len(errors.images[image].truth) - correct
    return Panel(_lay_out_errors_first(marks, window), correct, len(marks) - correct, missed)


def _lay_out_errors_first(marks: list[Mark], window: Window) -> Overlay:
    return lay_out(sorted(marks, key=lambda mark: mark.style == "correct"), window)


def _choose_close_ups(issues: list[LabelIssue]) -> list[LabelIssue]:
    """Take the kinds in turn, so that the commonest does not crowd out the others."""
    by_kind = defaultdict(list)
    for issue in issues:
        by_kind[issue.kind].append(issue)
    chosen = islice(filter(None, chain.from_iterable(zip_longest(*by_kind.values()))), _CLOSE_UPS)
    return sorted(chosen, key=lambda issue: get_args(Kind).index(issue.kind))


def _mark_issue(issue: LabelIssue) -> list[Mark]:
    boxes = {"label": issue.label_box, "suggested": issue.predicted_box}
    return [Mark(box, style) for style, box in boxes.items() if box]
