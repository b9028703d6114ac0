"""The loader replaces an unreadable training image with a readable one."""

import numpy as np
import pytest
import torch
from PIL import Image

from dusknet import DusknetError
from dusknet.data.datasets import ClassifiedImages
from dusknet.data.loader import LoaderConfig, load_classification_batches
from dusknet.data.shard import Shard
from dusknet.model.settings import Settings

SETTINGS = Settings(width=8, height=8, channels=3, batch=32, min_crop=8, max_crop=8, mixup=1)


@pytest.fixture
def data(tmp_path):
    """Class 0 is red and class 1 is green. The one image of class 2 is broken."""
    paths = [tmp_path / f"{name}.png" for name in ("red", "green", "broken")]
    Image.new("RGB", (8, 8), (255, 0, 0)).save(paths[0])
    Image.new("RGB", (8, 8), (0, 255, 0)).save(paths[1])
    paths[2].write_bytes(b"not an image")
    return ClassifiedImages(paths, np.arange(3))


def last_batch(data, iterations, device="cpu", **options):
    config = LoaderConfig(iterations, torch.device(device), torch.float32, seed=0, **options)
    return list(load_classification_batches(data, SETTINGS, 3, config))[-1]


def test_no_blank_is_shown_and_its_class_is_not_taught(data, device):
    images, truth = last_batch(data, range(12), device)
    assert not truth[:, 2].any()
    torch.testing.assert_close(images.mean((2, 3)), truth, atol=0.01, rtol=0)


def test_replacements_depend_on_the_seed_and_iteration_alone(data):
    whole = last_batch(data, range(4))
    shards = [last_batch(data, range(3, 4), shard=Shard(r, 2), cache_bytes=0) for r in range(2)]
    for expected, *parts in zip(whole, *shards, strict=True):
        assert torch.equal(torch.cat(parts), expected)


def test_one_broken_image_listed_many_times_ends_the_run(data):
    with pytest.raises(DusknetError, match="neither can most other"):
        last_batch(ClassifiedImages(data.images[2:] * 4, np.arange(4) % 3), range(1))
