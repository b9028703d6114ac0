"""Finding likely mistakes in the labels, from where a confident model disagrees with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from dusknet.metrics.coco import compute_ious
from dusknet.metrics.detection_errors import (
    MATCH_IOU,
    MIN_F1,
    DetectionErrors,
    Records,
    make_mask,
    match_greedily,
)

Kind = Literal["wrong_class", "missing", "duplicate", "loose"]
Box = tuple[float, float, float, float]

_CONFIDENT_RANGE = 0.5, 0.75
_SUPPORTING_SCORE = 0.25  # The model agrees with a label if a matching detection scores above this.
_OVERLAP_IOU = 0.2  # Boxes that overlap less are taken to be on different objects.
_DUPLICATE_IOU = 0.85
_LOOSE_MISFIT, _MAX_LOOSE_IOU = 2.5, 0.7  # A loose box has 2.5 times the model's usual 1 - IoU.


@dataclass(frozen=True)
class LabelIssue:
    """A label that is likely wrong. Boxes are left, top, right and bottom, in pixels."""

    kind: Kind
    image: Path
    label: str | None = None
    """The labelled class, or None if the label is missing."""
    label_box: Box | None = None
    predicted: str | None = None
    """The class that the model sees there, or None for a duplicate, which needs no model."""
    predicted_box: Box | None = None
    score: float | None = None


def find_label_issues(errors: DetectionErrors) -> list[LabelIssue]:
    """Return the issues that the model is surest of first, and then the duplicates."""
    # A model that is mostly wrong is no evidence against the labels.
    disputed = _find_disputed(errors) if errors.f1 >= MIN_F1 else ()
    return [*sorted(disputed, key=lambda each: -(each.score or 0)), *_find_duplicates(errors)]


def choose_confident_score(errors: DetectionErrors) -> float:
    """Return the score above which a detection may dispute a label.

    It is the best threshold, but kept within a range, because wrong labels push that threshold up.
    """
    return float(np.clip(errors.thresh, *_CONFIDENT_RANGE))


def _find_disputed(errors: DetectionErrors) -> Iterator[LabelIssue]:
    detections, truths, pairs = errors.detections, errors.truths, errors.pairs
    confident = detections["score"] > choose_confident_score(errors)
    unmatched = confident & errors.is_false
    # A class that the model never detects, or lacks, is bound to be taken for others.
    is_known = make_mask(len(errors.names), detections["class_id"])[truths["class_id"]]
    unsupported = is_known & (truths["score"] <= _SUPPORTING_SCORE)
    in_doubt = unmatched[pairs["detection"]] & unsupported[pairs["truth"]]
    wrong_class = pairs[in_doubt & ~errors.same_class & (pairs["iou"] >= MATCH_IOU)]
    matches = errors.matches[confident[errors.matches["detection"]]]
    loose = _select_loose(np.append(matches, pairs[in_doubt & errors.same_class]), matches, errors)

    for detection, truth, _ in match_greedily(np.append(wrong_class, loose)).tolist():
        found, wanted = _describe(errors, detections[detection]), _describe(errors, truths[truth])
        kind: Kind = "loose" if found[0] == wanted[0] else "wrong_class"
        image, score = errors.images[truths["image"][truth]].path, detections["score"][detection]
        yield LabelIssue(kind, image, *wanted, *found, float(score))

    on_a_label = make_mask(len(detections), pairs["detection"][pairs["iou"] >= _OVERLAP_IOU])
    for row in detections[unmatched & ~on_a_label]:
        image, score = errors.images[row["image"]].path, row["score"]
        yield LabelIssue("missing", image, None, None, *_describe(errors, row), float(score))


def _select_loose(candidates: Records, matches: Records, errors: DetectionErrors) -> Records:
    """Keep the pairs that fit far worse than the model's `matches` usually do."""
    usual_misfit = 1 - np.median(matches["iou"]) if len(matches) else 1
    limit = min(_MAX_LOOSE_IOU, 1 - _LOOSE_MISFIT * usual_misfit)
    # A detection that covers several labels has more likely merged them.
    overlapping = errors.pairs[errors.same_class & (errors.pairs["iou"] >= _OVERLAP_IOU)]
    covered = np.bincount(overlapping["detection"], minlength=len(errors.detections))
    is_poor = (candidates["iou"] >= _OVERLAP_IOU) & (candidates["iou"] < limit)
    return candidates[is_poor & (covered[candidates["detection"]] == 1)]


def _find_duplicates(errors: DetectionErrors) -> Iterator[LabelIssue]:
    ends = np.cumsum([len(image.truth) for image in errors.images])
    for image, own in zip(errors.images, np.split(errors.truths, ends[:-1]), strict=True):
        if len(own) > 1:
            coincide = compute_ious(own["corners"], own["corners"]) >= _DUPLICATE_IOU
            repeats = np.tril(coincide & (own["class_id"][:, None] == own["class_id"]), -1)
            for row in own[repeats.any(1)]:
                yield LabelIssue("duplicate", image.path, *_describe(errors, row))


def _describe(errors: DetectionErrors, row: Records) -> tuple[str, Box]:
    return errors.names[row["class_id"]], tuple(row["corners"].ravel().round(1).tolist())
