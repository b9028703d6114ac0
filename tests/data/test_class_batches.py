from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.launches import launching

from dusknet.data.datasets import ClassifiedImages
from dusknet.data.loader import LoaderConfig, load_classification_batches
from dusknet.model.settings import Settings

BASE = Settings(width=32, height=32, channels=3, batch=64, min_crop=32, max_crop=32, flip=False)
RAMPS = np.dstack([*np.meshgrid(*[np.arange(64) * 4] * 2), np.zeros((64, 64))]).astype(np.uint8)


def batch(folder, pictures, device="cpu", **settings):
    paths = [Path(folder, f"{number}.png") for number in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        Image.fromarray(picture).save(path)
    data = ClassifiedImages(paths, np.arange(len(paths)))
    config = LoaderConfig(range(1), torch.device(device), torch.float32, seed=0)
    ((images, truth),) = load_classification_batches(
        data, replace(BASE, **settings), len(paths), config
    )
    return images.cpu(), truth.cpu()


def measure_source_steps(images):
    """Return how far one output pixel across, and one down, moves in the source image RAMPS."""
    middle = images[:, :2, 12:21:8, 12:21:8] * 255 / 4 / 8
    return middle[:, :, 0, 1] - middle[:, :, 0, 0], middle[:, :, 1, 0] - middle[:, :, 0, 0]


def test_without_augmentation_an_image_is_itself(tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    images, _ = batch(tmp_path, [picture])
    assert np.array_equal((images[5] * 255).round().permute(1, 2, 0), picture)


def test_the_short_side_is_scaled_into_the_crop_range(tmp_path):
    across, down = measure_source_steps(batch(tmp_path, [RAMPS], min_crop=40, max_crop=80)[0])
    sides = 64 / across[:, 0]
    assert 38 < sides.min() < 46 and 72 < sides.max() < 84
    torch.testing.assert_close(across[:, 0], down[:, 1], atol=0.07, rtol=0)


def test_rotations_are_rigid_and_within_the_angle(tmp_path):
    across, down = measure_source_steps(batch(tmp_path, [RAMPS], angle=30)[0])
    degrees = torch.atan2(across[:, 1], across[:, 0]).rad2deg()
    assert -32 < degrees.min() < -22 and 22 < degrees.max() < 32
    assert (across * down).sum(1).abs().max() < 0.2


def test_aspect_and_flip(tmp_path):
    across, down = measure_source_steps(batch(tmp_path, [RAMPS], aspect=0.75, flip=True)[0])
    ratio = across[:, 0] / down[:, 1]
    assert 20 < (ratio < 0).sum() < 44
    assert 0.7 < ratio.abs().min() < 0.85 and 1.2 < ratio.abs().max() < 1.4


@pytest.mark.parametrize("mix", ["mixup", "cutmix", "mosaic", "cutmix mosaic"])
def test_a_class_is_weighted_by_its_visible_area(tmp_path, mix):
    colours = [np.full((32, 32, 3), 255 * row, np.uint8) for row in np.eye(3)]
    images, truth = batch(tmp_path, colours, **dict.fromkeys(mix.split(), True))
    torch.testing.assert_close(images.mean((2, 3)), truth, atol=0.004, rtol=0)
    assert 10 < (truth.amax(1) < 0.99).sum() < 44


def test_label_smoothing(tmp_path):
    _, truth = batch(tmp_path, [RAMPS] * 3, label_smooth_eps=0.2)
    torch.testing.assert_close(truth.sort().values, torch.tensor([0.1, 0.1, 0.8]).expand(64, 3))


def test_blur_applies_to_some_images(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    assert 5 < (batch(tmp_path, [noise], blur=1)[0].std((1, 2, 3)) < 0.1).sum() < 30


def test_kernel_draws_what_pytorch_does(tmp_path, triton_device, monkeypatch):
    from dusknet.kernels.triton import render as kernels

    pictures = [RAMPS, RAMPS[::-1, :50, ::-1].copy()]
    recipe = {"batch": 8, "height": 20, "max_crop": 70, "angle": 40, "aspect": 2, "cutmix": True}
    with launching(kernels._render):
        got, _ = batch(tmp_path, pictures, triton_device, **recipe)
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    assert (got - batch(tmp_path, pictures, **recipe)[0]).abs().max() < 1 / 255
