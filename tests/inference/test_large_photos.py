"""Memory stays bounded by bytes, however many photos make a batch."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dusknet
from dusknet.inference import stream

PHOTOS, PHOTO_BYTES = 40, 1000 * 800 * 3


@pytest.fixture
def photos(classifier_project, project, monkeypatch):
    """The photos and the budgets are both about a fifteenth of their real size."""
    monkeypatch.setattr(stream, "_BATCH_BYTES", 3 * PHOTO_BYTES, raising=False)
    monkeypatch.setattr(stream, "_READ_AHEAD_BYTES", 7 * PHOTO_BYTES, raising=False)
    Image.open("images/0.png").resize((1000, 800)).save("images/0.jpg")
    Path("list.txt").write_text("images/0.jpg\n" * PHOTOS)
    return ["images/0.jpg"] * PHOTOS


def most_photos_held(work):
    work()  # imports and compiles
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / PHOTO_BYTES
    finally:
        tracemalloc.stop()


def test_map_holds_few_photos(photos, run):
    def score():
        assert run("detector map obj.data net.cfg net.weights").code == 0

    assert 1 < most_photos_held(score) < PHOTOS / 2


@pytest.mark.parametrize(("cfg", "method"), [("net.cfg", "detect"), ("c.cfg", "classify")])
def test_a_list_of_paths_holds_few_photos(photos, cfg, method):
    call = getattr(dusknet.load(cfg), method)
    assert 1 < most_photos_held(lambda: call(photos)) < PHOTOS / 2


def test_short_batches_keep_the_order_and_come_in_few_sizes():
    megabytes = [1] * 25 + [36] * 9 + [200] + [1] * 30
    images = [np.broadcast_to(np.uint8(0), (n << 20,)) for n in megabytes]
    batches = list(stream.batch_images(enumerate(images), 12))
    assert [index for batch in batches for index, _ in batch] == list(range(len(images)))
    assert [len(batch) for batch in batches] == [12, 12, 4, 4, 2, 1, 12, 12, 6]
