"""The same boxes, written in any label format, are read alike."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.label_formats import WRITERS, Photo, assert_same_boxes, write_images

from dusknet.project.dataset import read_dataset
from dusknet.project.split import hold_out

NAMES = ["cat", "traffic light", "R&D <b>", 'say "no"; or, yes', "лёд", "火星", "no"]


@pytest.fixture(scope="module")
def aquarium(reference_data):
    """The photos and the class names, read without dusknet."""
    folder, photos = reference_data / "data/aquarium", []
    names = (folder / "obj.names").read_text().split()
    for path in sorted(folder.glob("images/*.jpg")):
        with Image.open(path) as image:
            width, height = image.size
        boxes = []
        for line in dict.fromkeys(path.with_suffix(".txt").read_text().splitlines()):
            n, x, y, w, h = map(float, line.split())
            left, right = (round(width * (x + half * w), 2) for half in (-0.5, 0.5))
            top, bottom = (round(height * (y + half * h), 2) for half in (-0.5, 0.5))
            if w and h:
                boxes.append((names[int(n)], left, top, right, bottom))
        photos.append(Photo(path.name, (width, height), boxes))
    return photos, names


@pytest.mark.parametrize("form", WRITERS)
def test_aquarium(aquarium, reference_data, tmp_path, form):
    photos, names = aquarium
    (tmp_path / "images").mkdir()
    for photo in photos:
        original = reference_data / "data/aquarium/images" / photo.name
        (tmp_path / "images" / photo.name).symlink_to(original)
    WRITERS[form](tmp_path, photos, names)
    assert_same_boxes(read_dataset(tmp_path), photos)


@st.composite
def photo_sets(draw):
    def draw_span(side):
        low = draw(st.integers(0, side - 4))
        return low, draw(st.integers(low + 3, side)) - draw(st.sampled_from([0, 0.25]))

    stems = st.sampled_from(["a", "b.v2", "IMG 7", "0001", "été", "test_tube", "x_1", "x"])
    photos = []
    for number, stem in enumerate(draw(st.lists(stems, min_size=1, max_size=5, unique=True))):
        size, boxes = (draw(st.integers(16, 400)), draw(st.integers(16, 400))), []
        for name in draw(st.lists(st.sampled_from(NAMES), min_size=int(number == 0), max_size=5)):
            (left, right), (top, bottom) = map(draw_span, size)
            boxes.append((name, left, top, right, bottom))
        suffix = draw(st.sampled_from([".jpg", ".JPG", ".bmp"]))
        photos.append(Photo(stem + suffix, size, list(dict.fromkeys(boxes))))
    return photos


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(photo_sets())
def test_random_sets(form, photos):
    with TemporaryDirectory() as scratch:
        write_images(Path(scratch, "images"), photos)
        WRITERS[form](Path(scratch), photos, NAMES)
        assert_same_boxes(read_dataset(scratch), photos)


@pytest.mark.parametrize("name", ["aquarium", "thermal", "bccd"])
@pytest.mark.parametrize("source", ["", "obj.data"])
def test_real_sets_keep_their_own_lists(reference_data, name, source):
    folder = reference_data / "data" / name
    dataset = hold_out(read_dataset(folder / source), folder)
    for images, listing in (dataset.train, "train.txt"), (dataset.valid, "valid.txt"):
        assert sorted(images) == sorted(
            map(folder.joinpath, (folder / listing).read_text().split())
        )
