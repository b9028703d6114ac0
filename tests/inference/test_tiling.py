"""Tiled detection finds each object of a large photo once, wherever the seams fall."""

import numpy as np
import pytest
from scipy import ndimage

import dusknet
from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.inference.detector import DetectOptions
from dusknet.inference.tiling import TiledDetector, choose_tiles

INPUT = 100, 100
OPTIONS = DetectOptions(0.25)


class RectangleDetector:
    """Finds the rectangles, or parts of them, that are at least 5 % of the image's size.

    A rectangle in channel C is of class C. One in two channels is one box with two classes.
    """

    batch_size = 12

    def __init__(self):
        self.batch_sizes = set()

    def predict(self, images, options):
        self.batch_sizes.add(len(images))
        return [self.detect(image, options.agnostic_nms) for image in images]

    def detect(self, image, agnostic):
        height, width = image.shape[:2]
        rows = []
        for box_id, (ys, xs) in enumerate(ndimage.find_objects(ndimage.label(image.any(2))[0])):
            w, h = (xs.stop - xs.start) / width, (ys.stop - ys.start) / height
            classes = np.flatnonzero(image[ys.start, xs.start])[: 1 if agnostic else None]
            box = xs.start / width + w / 2, ys.start / height + h / 2, w, h
            rows += [(*box, 0.9 - 0.1 * c, c, box_id) for c in classes if max(w, h) >= 0.05]
        table = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 7)
        return Boxes(table[:, :4], table[:, 4], *table[:, 5:].T.astype(int), (width, height))


def paint(size, rectangles, channels=0):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for left, top, right, bottom in rectangles:
        image[top:bottom, left:right, channels] = 255
    return image


def detect(image, options=OPTIONS):
    return TiledDetector(RectangleDetector(), INPUT).predict([image], options)[0]


@pytest.mark.parametrize("seed", range(6))
def test_objects_of_every_size_are_found_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    size, rectangles = tuple(rng.integers(600, 900, 2).tolist()), []
    for side in [350, 160, 120, *rng.integers(8, 90, 60)]:
        extent = rng.integers(side * 2 // 3, side + 1, 2)
        low = rng.integers(0, size - extent + 1)
        if all((low > other[2:]).any() or (low + extent < other[:2]).any() for other in rectangles):
            rectangles.append(np.concatenate([low, low + extent]))
    image = paint(size, rectangles)
    found = detect(image)
    assert len(RectangleDetector().detect(image, False)) < len(rectangles) == len(found)
    errors = np.abs(found.to_corners()[:, None] - rectangles).max(2)
    assert errors.min(0).max() < 0.01
    assert (np.diff(found.scores) <= 0).all()


def test_a_box_with_two_classes_stays_one_box():
    found = detect(paint((400, 300), [(80, 80, 95, 95), (200, 200, 220, 220)], [0, 2]))
    assert sorted(found.classes) == [0, 0, 2, 2]
    assert len(found.keep_best_classes()) == 2


@pytest.mark.parametrize(("agnostic", "count"), [(False, 2), (True, 1)])
def test_agnostic_nms_holds_across_tiles(agnostic, count):
    class Undecided(RectangleDetector):
        def detect(self, image, agnostic):
            return super().detect(image if image.shape[1] == 100 else image[..., ::-1], agnostic)

    image, options = (
        paint((150, 100), [(60, 40, 90, 70)]),
        DetectOptions(0.25, agnostic_nms=agnostic),
    )
    assert len(TiledDetector(Undecided(), INPUT).predict([image], options)[0]) == count


def test_each_photo_of_a_batch_gets_its_own_boxes():
    sizes = (500, 300), (60, 60), (3000, 30), (300, 300), (1, 1)
    counts = [1, 2, 1, 0, 0]
    rectangles = [(5, 5, 20, 20), (30, 30, 50, 50)]
    images = [paint(size, rectangles[:n]) for size, n in zip(sizes, counts, strict=True)]
    found = TiledDetector(RectangleDetector(), INPUT).predict(images, OPTIONS)
    assert [(each.image_size, len(each)) for each in found] == list(zip(sizes, counts, strict=True))


def test_photos_of_many_sizes_need_few_batch_sizes():
    detector = RectangleDetector()
    for width in range(50, 1500, 70):
        TiledDetector(detector, INPUT).predict([paint((width, 100), [])], OPTIONS)
    assert detector.batch_sizes <= {1, 2, 4, 8, detector.batch_size}


@pytest.mark.parametrize("photo", [(101, 60), (640, 480), (1001, 37)])
def test_the_finest_tiles_cover_the_photo(photo):
    *tiles, whole = choose_tiles(photo, (100, 60))
    finest = [tile for tile in tiles if tile[2] - tile[0] == 100]
    assert whole == (0, 0, *photo)
    assert paint(photo, finest)[..., 0].all()


def test_a_tiny_tile_is_refused():
    with pytest.raises(DusknetError, match="at least 32 pixels"):
        TiledDetector(RectangleDetector(), INPUT, 8)


def test_a_network_tiles_only_photos_that_are_larger_than_its_input(project):
    model = dusknet.load("net.cfg", "net.weights")
    settings = model.engine.net.settings
    shape = 3 * settings.height, 3 * settings.width, 3
    large = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    small = large[: settings.height, : settings.width]
    plain, tiled = (model.detect(small, 0.01, tile=tile) for tile in (False, True))
    assert len(plain) > 0
    np.testing.assert_array_equal(tiled.boxes, plain.boxes)
    np.testing.assert_array_equal(tiled.scores, plain.scores)
    assert len(model.detect(large, 0.01, tile=True)) > len(model.detect(large, 0.01))


def test_a_tile_given_as_a_width_and_a_height_is_refused():
    with pytest.raises(DusknetError, match=r"longer side in pixels, not \(64, 64\)"):
        TiledDetector(RectangleDetector(), INPUT, (64, 64))
