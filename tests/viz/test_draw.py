import numpy as np
import pytest

from dusknet.formats.boxes import Boxes
from dusknet.viz.draw import draw_caption_on, draw_counting_line_on, draw_detections, draw_on

NAMES = ["cat", "dog"]


def make_boxes(rows, box_ids=None, size=(200, 100)):
    """Each row is a box, its score and its class."""
    rows = np.float32(rows)
    box_ids = np.array(box_ids or range(len(rows)))
    return Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), box_ids, size)


def draw(boxes, names=NAMES, **options):
    draw_on(pixels := np.zeros((*boxes.image_size[::-1], 3), np.uint8), boxes, names, **options)
    return pixels


def test_an_outline_lies_on_the_box_with_its_label_above():
    drawn = draw(make_boxes([[0.5, 0.5, 0.5, 0.5, 0.9, 0]])).any(2)
    assert drawn[25:76, [50, 150]].all() and drawn[[25, 75], 50:151].all()
    assert drawn[15:25, 50:80].any() and not drawn[26:75, 51:150].any()
    assert not drawn[76:].any() and not drawn[:, :50].any() and not drawn[:, 151:].any()


def test_a_label_shows_the_track_the_score_and_every_class():
    box = [0.5, 0.5, 0.5, 0.5]
    one, two = make_boxes([[*box, 0.9, 0]]), make_boxes([[*box, 0.9, 0], [*box, 0.5, 1]], [3, 3])
    pictures = [draw(one), draw(two), draw(one, with_scores=False)]
    pictures += [draw(one, track_ids=np.array([track])) for track in (7, 8)]
    assert len({picture.tobytes() for picture in pictures}) == 5


@pytest.mark.parametrize("size", [(1, 1), (9, 300), (300, 9), (6000, 40)])
def test_boxes_and_labels_that_stick_out_are_clipped(size):
    rows = [[0, 0, 1, 1], [1, 1, 0.1, 0.1], [5, -5, 1, 1], [0.5, 0.5, 0, 0], [np.nan, 0, 1, 1]]
    boxes = make_boxes([[*row, 0.5, n % 2] for n, row in enumerate(rows)], size=size)
    assert draw(boxes, ["long " * 999, ""]).any()


def test_draw_detections_draws_the_same_on_a_copy():
    boxes, pixels = make_boxes([[0.5, 0.5, 0.5, 0.5, 0.9, 1]]), np.zeros((100, 200, 3), np.uint8)
    assert np.array_equal(draw_detections(pixels, boxes, NAMES), draw(boxes)) and not pixels.any()


def test_a_counting_line_is_drawn_with_its_counts():
    first, second = np.zeros((2, 100, 200, 3), np.uint8)
    draw_counting_line_on(first, (-50, 60, 500, 60), {1: {"up": 1, "down": 2}}, NAMES)
    draw_counting_line_on(second, (-50, 60, 500, 60), {1: {"up": 2, "down": 1}}, NAMES)
    assert first[60].any(1).all() and not first[20:55].any()
    assert not np.array_equal(first[:20], second[:20])


def test_a_gauge_fills_its_share_of_the_width():
    draw_caption_on(pixels := np.zeros((100, 200, 3), np.uint8), [], gauge=0.25)
    assert pixels[-1].any(1).sum() == 50
