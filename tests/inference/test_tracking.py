"""The tracker keeps an object's id, and the line counter counts each crossing once."""

import pickle

import numpy as np
import pytest

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.inference.counting import LineCounter
from dusknet.inference.tracking import Tracker

SIZE = 1000, 500
FPS, THRESH = 30, 0.25


def box(x, y=250, score=0.9, class_id=0, side=40):
    return x, y, side, side, score, class_id


def frame(*rows):
    """A box's id is its place among the arguments."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    boxes = (table[:, :4] / (SIZE * 2)).astype(np.float32)
    found = Boxes(boxes, table[:, 4], table[:, 5].astype(int), np.arange(len(rows)), SIZE)
    return found.take(np.argsort(-found.scores, kind="stable"))


def track(frames, fps=FPS):
    """Return each frame's track ids, in the order of its boxes."""
    tracker = Tracker(fps, THRESH)
    results = (tracker.update(each) for each in frames)
    return [ids[np.argsort(boxes.box_ids)].tolist() for boxes, ids in results]


def count(frames, line=(500, 100, 500, 400)):
    tracker, counter = Tracker(FPS, THRESH), LineCounter(line)
    for each in frames:
        counter.update(*tracker.update(each))
    return counter.counts


def walk(*corners, step=5):
    """Return the frames of one object that moves from point to point."""
    legs = zip(np.array(corners[:-1]), np.array(corners[1:]), strict=True)
    points = [np.linspace(a, b, int(np.hypot(*(b - a)) / step)) for a, b in legs]
    return [frame(box(x, y)) for x, y in np.concatenate(points)]


def test_each_tracker_numbers_from_one_and_a_single_false_box_takes_no_id():
    frames = [frame(box(100)), frame(box(100), box(800)), *[frame(box(100), box(400))] * 2]
    assert track(frames) == track(frames) == [[1], [1], [1], [1, 2]]


def test_a_low_score_continues_a_track_but_starts_none():
    frames = [frame(box(100))] + [frame(box(100, score=0.15), box(800, score=0.15))] * 3
    assert track(frames) == [[1]] * 4
    assert Tracker(FPS, THRESH).low_thresh < THRESH
    assert Tracker(FPS, 0.01).low_thresh <= 0.01


@pytest.mark.parametrize("seed", range(5))
def test_objects_keep_their_ids_when_one_passes_behind_the_other(seed):
    noise = np.random.default_rng(seed).normal(0, 1.5, (100, 4))
    frames = []
    for t, (a, b, c, d) in enumerate(noise):
        front, back = box(300 + 4 * t + a, 250 + b), box(700 - 4 * t + c, 250 + d, score=0.8)
        frames.append(frame(front) if 44 < t < 56 else frame(front, back))
    assert track(frames) == [[1, 2][: len(each)] for each in frames]


@pytest.mark.parametrize(("hidden_seconds", "last_id"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("fps", [5, 120])
def test_a_hidden_object_is_remembered_for_a_time(fps, hidden_seconds, last_id):
    times = np.arange(0, hidden_seconds + 2, 1 / fps)
    frames = [frame() if 1 < t < 1 + hidden_seconds else frame(box(100 + 80 * t)) for t in times]
    assert track(frames, fps)[-1] == [last_id]


def test_boxes_need_not_overlap_from_frame_to_frame():
    assert track([frame(box(20 + 30 * t, side=20)) for t in range(30)]) == [[1]] * 30


def test_skipped_frames_are_allowed_for():
    """After the gap, the second object is where the first would be one frame on."""
    tracker = Tracker(FPS, THRESH)
    for t in [*range(10), 20]:
        _, ids = tracker.update(frame(box(200 + 10 * t), box(100 + 10 * t, score=0.8)), t)
    assert ids.tolist() == [1, 2]


def test_a_detector_that_takes_seconds_a_frame_still_gets_tracks():
    tracker = Tracker(FPS, THRESH)
    ids = [tracker.update(frame(box(500 + t)), 100 * t)[1].tolist() for t in range(5)]
    assert ids == [[1]] * 5


def test_an_object_that_leaves_does_not_hand_its_id_to_one_that_enters():
    frames = [*walk((800, 250), (995, 250)), *[frame()] * 10, *walk((995, 250), (900, 250))]
    assert track(frames)[-1] == [2]


def test_a_flickering_class_keeps_the_id_and_the_usual_class():
    tracker = Tracker(FPS, THRESH)
    for t, class_id in enumerate([3, 3, 3, 7, 3, 7, 7, 3]):
        boxes, ids = tracker.update(frame(box(100 + 3 * t, class_id=class_id)))
        assert (ids.tolist(), boxes.classes.tolist()) == ([1], [3])
    for _ in range(5):
        boxes, ids = tracker.update(frame(box(124, class_id=7)))
    assert (ids.tolist(), boxes.classes.tolist()) == ([1], [7])


def test_an_object_found_as_two_classes_is_one_track():
    assert track([frame(box(100), box(102, score=0.6, class_id=1))] * 3) == [[1]] * 3


def test_degenerate_boxes_do_not_upset_the_others():
    frames = [frame(box(100), box(500, side=0), box(700, score=0.5, side=1e-20))] * 3
    assert [ids[0] for ids in track(frames)] == [1, 1, 1]


def test_memory_stays_flat(monkeypatch):
    monkeypatch.setattr("dusknet.inference.counting._HIDDEN_TRACKS_KEPT", 50)
    tracker, counter = Tracker(2, THRESH), LineCounter((500, 0, 500, 500))
    rng, sizes = np.random.default_rng(0), []
    for _ in range(200):
        objects = frame(*(box(*rng.uniform(0, SIZE), side=2) for _ in range(10)))
        for _ in range(2):
            counter.update(*tracker.update(objects))
        sizes.append(len(pickle.dumps((tracker, counter))))
    assert tracker.update(objects)[1].max() > 1000
    assert max(sizes[100:]) < 1.2 * max(sizes[:20])


@pytest.mark.parametrize(
    ("path", "left", "right"),
    [
        ([(400, 250), (600, 250)], 0, 1),
        ([(600, 250), (400, 250)], 1, 0),
        ([(400, 250), (600, 250), (400, 250)], 1, 1),
        ([(400, 250), (504, 250), (400, 250)], 0, 0),
        ([(400, 80), (600, 80)], 0, 0),
        ([(400, 420), (600, 420)], 0, 0),
        ([(400, 250), (400, 50), (600, 50), (600, 250), (400, 250)], 1, 0),
        ([(495, 250), (600, 250)], 0, 1),
    ],
    ids=["right", "left", "and back", "touch", "above", "below", "round an end", "from near"],
)
def test_crossings(path, left, right):
    expected = {0: {"left": left, "right": right}} if left or right else {}
    assert count(walk(*path)) == count(walk(*path), (500, 400, 500, 100)) == expected


@pytest.mark.parametrize("line", [(0, 250, 1000, 250), (900, 400, 100, 100)])
def test_a_line_that_is_more_level_than_upright_counts_up_and_down(line):
    assert count(walk((500, 100), (500, 400)), line) == {0: {"up": 0, "down": 1}}


def test_a_line_may_be_given_as_two_points():
    frames = walk((400, 250), (600, 250))
    assert count(frames, [(500, 100), (500, 400)]) == {0: {"left": 0, "right": 1}}


def test_an_object_that_jitters_on_the_line_counts_once():
    jitter = [frame(box(500 + x)) for x in np.random.default_rng(0).uniform(-8, 8, 200)]
    frames = walk((400, 250), (500, 250)) + jitter + walk((500, 250), (600, 250))
    assert count(frames) == {0: {"left": 0, "right": 1}}


@pytest.mark.parametrize(("end_y", "expected"), [(330, {0: {"left": 0, "right": 1}}), (90, {})])
def test_a_crossing_while_hidden_counts_if_it_was_between_the_ends(end_y, expected):
    frames = walk((350, 70), (650, end_y))
    middle = len(frames) // 2
    frames[middle - 8 : middle + 8] = [frame()] * 16
    assert count(frames) == expected


def test_counts_are_by_class():
    frames = [
        frame(box(400 + x, 150, class_id=2), box(600 - x, 250), box(600 - x, 350))
        for x in range(0, 200, 5)
    ]
    assert count(frames) == {2: {"left": 0, "right": 1}, 0: {"left": 2, "right": 0}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ((1, 2, 3), "four numbers"),
        ((0, 0, float("nan"), 5), "four numbers"),
        ("0,250,1000,250", "four numbers"),
        (250, "four numbers"),
        ((5, 5, 5, 5), "too short"),
        ((0, 0.5, 1, 0.5), "in pixels"),
        ((0, 700, 1000, 700), "outside the 1000x500 picture"),
    ],
)
def test_a_line_that_can_count_nothing_is_refused(line, message):
    with pytest.raises(DusknetError, match=message):
        count([frame()], line)
