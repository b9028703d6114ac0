import numpy as np
import pytest

from dusknet.data.datasets import NO_BOXES
from dusknet.formats.boxes import Boxes
from dusknet.metrics.anchors import fit_anchors
from dusknet.metrics.detection import MapAccumulator, MapOptions, Recall

LEFT, RIGHT, ELSEWHERE = (0.2, 0.5, 0.2, 0.2), (0.8, 0.5, 0.2, 0.2), (0.5, 0.1, 0.1, 0.1)
TRUTH = np.array([[*LEFT, 0], [*RIGHT, 0]], np.float32)


def make_boxes(*boxes):
    """Make detections of class 0, with the scores 0.9, 0.6, 0.3 and so on."""
    rank = np.arange(len(boxes))
    return Boxes(np.float32(boxes).reshape(-1, 4), 0.9 - 0.3 * rank, 0 * rank, rank, (9, 9))


def report(detections, difficult=NO_BOXES, **options):
    accumulator = MapAccumulator(["seen", "absent"], MapOptions(**options))
    accumulator.add(detections, TRUTH, difficult)
    return accumulator.report()


def test_a_second_detection_of_a_truth_is_false():
    result = report(make_boxes(LEFT, LEFT, RIGHT))
    assert result.average_precisions == pytest.approx([(1 + 2 / 3) / 2, 0])
    assert result.value == pytest.approx((1 + 2 / 3) / 4)
    assert (result.true_positives, result.false_positives) == ([2, 0], [1, 0])
    assert result.mean_iou == pytest.approx(2 / 3)


def test_thresh_moves_only_the_counts():
    low, high = (report(make_boxes(LEFT, ELSEWHERE, RIGHT), thresh=t) for t in (0.25, 0.7))
    assert low.value == high.value
    assert (high.true_positives, high.false_positives) == ([1, 0], [0, 0])


def test_sampled_recalls():
    assert report(make_boxes(LEFT), points=11).average_precisions[0] == pytest.approx(6 / 11)


def test_a_detection_of_a_difficult_box_is_ignored():
    difficult = np.array([[*ELSEWHERE, 0]], np.float32)
    assert report(make_boxes(ELSEWHERE, LEFT, RIGHT), difficult).average_precisions[0] == 1


def test_no_detections():
    assert report(make_boxes()).value == 0


def test_recall():
    recall = Recall().accumulate(make_boxes(LEFT, ELSEWHERE), TRUTH).accumulate(make_boxes(), TRUTH)
    assert recall == Recall(2, 2, 4, 1, pytest.approx(1))


def test_anchors_find_the_clusters():
    rng, centres = np.random.default_rng(0), np.array([[10, 12], [60, 20], [50, 90]])
    sizes = np.repeat(centres, 100, 0) * rng.uniform(0.95, 1.05, (300, 2))
    anchors, mean_iou = fit_anchors(sizes, 3, rng)
    np.testing.assert_allclose(anchors, centres, rtol=0.02)
    assert mean_iou > 0.93
