from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.photos import make_picture

from dusknet.data import cache
from dusknet.data.datasets import read_labelled_images
from dusknet.data.prefetch import map_ahead

IMAGE_BYTES = 80 * 60 * 3


def open_cache(cache_bytes, shape=(3, 64, 64), letter_box=False):
    data = read_labelled_images(Path("list.txt"), 2)
    return closing(cache.ImageCache(data, shape, cache_bytes, letter_box))


@pytest.mark.parametrize("capacity", [0, 2, 6])
def test_only_what_does_not_fit_is_decoded_again(project, monkeypatch, capacity):
    decoded, read = [], cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda path: decoded.append(path) or read(path))
    with open_cache(capacity * IMAGE_BYTES) as images:
        for _ in range(3):
            images.fetch([0, 1, 2, 3, 4, 5, 5])
    assert len(decoded) == 6 + 2 * (6 - capacity)


def test_large_photos_are_kept_at_twice_the_networks_size(project):
    with open_cache(0, shape=(1, 15, 10)) as images:
        assert images.fetch([0])[0].pixels.shape == (30, 40, 1)
    with open_cache(0, shape=(1, 15, 10), letter_box=True) as images:
        assert images.fetch([0])[0].pixels.shape == (15, 20, 1)


def test_shrinking_moves_nothing(project):
    Image.fromarray(make_picture(403, 301)).save("images/0.png")
    with open_cache(0, shape=(3, 32, 32)) as images:
        pixels = images.fetch([0])[0].pixels
    centres = [(np.arange(new) + 0.5) * old / new - 0.5 for old, new in ((403, 86), (301, 64))]
    want = np.dstack(np.meshgrid(centres[0] * 255 / 402, centres[1] * 255 / 300))
    assert pixels.flags.c_contiguous
    np.testing.assert_allclose(pixels[..., :2], want, atol=1)


def test_work_ahead_is_bounded_and_in_order():
    items = iter(range(100))
    with closing(map_ahead(str, items, ahead=3)) as results:
        assert [next(results), next(results)] == ["0", "1"]
    assert next(items) == 5


def test_preloading_stops_when_the_cache_is_full(project, monkeypatch):
    with open_cache(4 * IMAGE_BYTES) as images:
        images.preload().result()
        monkeypatch.setattr(cache, "read_image", None)
        assert [source.pixels.shape for source in images.fetch([0, 1, 2, 3])] == [(60, 80, 3)] * 4
