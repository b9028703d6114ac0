"""The best threshold, the types of error and the label issues, on detections with known faults."""

import json
from pathlib import Path

import pytest
from support.reports import make_report, make_right_images

from dusknet.metrics.detection_errors import Outcome

NAMES = ["cat", "dog", "bird"]
CAT, DOG, BIRD = ((class_id, 10, 10, 50, 50) for class_id in range(3))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_best_threshold_is_midway_between_false_and_true_detections():
    report = make_report(NAMES, make_right_images(30, 0.8) | {"a.png": ([], [(*CAT, 0.4)])})
    assert (report.best_thresh, report.f1, report.precision, report.recall) == (0.6, 1, 1, 1)
    assert report.is_thresh_reliable


@pytest.mark.parametrize(
    ("right", "missed", "has_best"), [(29, 0, True), (4, 36, True), (0, 40, False)]
)
def test_few_labels_or_a_weak_model_give_no_reliable_threshold(right, missed, has_best):
    images = make_right_images(right) | {f"{n}.png": ([CAT], []) for n in range(missed)}
    report = make_report(NAMES, images)
    assert not report.is_thresh_reliable and (report.best_thresh is not None) == has_best


def test_each_false_positive_has_a_type_and_a_place_in_the_confusion_matrix():
    faults = {
        "duplicate.png": ([CAT], [(*CAT, 0.9), (0, 12, 10, 52, 50, 0.9)]),
        "confused.png": ([CAT], [(*DOG, 0.9)]),
        "shifted.png": ([DOG], [(1, 30, 10, 70, 50, 0.9)]),
        "empty.png": ([], [(*BIRD, 0.9), (*DOG, 0.05)]),
    }
    report = make_report(NAMES, faults | make_right_images(10))
    wanted = "TRUE DUPLICATE WRONG_CLASS POOR_LOCATION BACKGROUND UNCOUNTED".split()
    assert [Outcome(each).name for each in report._errors.outcomes[:6]] == wanted
    assert report._errors.count_errors_by_image().tolist() == [1, 2, 2, 1, *[0] * 10]
    assert report.confusion == {
        ("cat", "cat"): 6,
        ("dog", "dog"): 5,
        ("cat", "dog"): 1,
        ("dog", None): 1,
        **{(None, name): 1 for name in NAMES},
    }
    assert (report.precision, report.recall) == (11 / 15, 11 / 13)


def test_label_mistakes_are_told_from_the_models_own():
    mistakes = {
        "missing.png": ([], [(*CAT, 0.95)]),
        "wrong_class.png": ([CAT], [(*DOG, 0.9), (*CAT, 0.05)]),
        "loose.png": ([(0, 5, 5, 57, 57)], [(*CAT, 0.85)]),
        "loose.very.png": ([(0, 0, 0, 80, 80)], [(*CAT, 0.8)]),
        "duplicate.png": ([CAT, (0, 11, 10, 50, 50)], [(*CAT, 0.9)]),
    }
    innocent = {
        "unsure.png": ([], [(*CAT, 0.4)]),
        "found_twice.png": ([CAT], [(*CAT, 0.9), (0, 25, 10, 65, 50, 0.8), (*DOG, 0.7)]),
        "merged.png": ([CAT, (0, 60, 10, 100, 50)], [(0, 10, 10, 100, 50, 0.9)]),
        "unknown_class.png": ([BIRD], [(*CAT, 0.9)]),
        "two_classes.png": ([CAT, DOG], []),
    }
    report = make_report(NAMES, make_right_images(30) | innocent | mistakes)
    found = [(issue.image, issue.kind) for issue in report.label_issues]
    assert found == [(Path(name), name.split(".")[0]) for name in mistakes]
    assert json.loads(report.to_json())["label_issues"][1] == {
        "kind": "wrong_class",
        "image": "wrong_class.png",
        "score": pytest.approx(0.9),
        "label": "cat",
        "label_box": [10, 10, 50, 50],
        "predicted": "dog",
        "predicted_box": [10, 10, 50, 50],
    }


def test_a_model_that_is_mostly_wrong_doubts_no_label():
    images = {f"{n}.png": ([DOG], [(*CAT, 0.9)]) for n in range(20)}
    assert make_report(NAMES, images | make_right_images(2)).label_issues == []
