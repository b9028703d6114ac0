from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.launches import launching

from dusknet.data.augment import zoom
from dusknet.data.datasets import NO_BOXES, LabelledImages
from dusknet.data.loader import LoaderConfig, load_detection_batches
from dusknet.data.resize import Resize, to_input
from dusknet.data.shard import UNSHARDED, Shard
from dusknet.model.layers.head import HeadOptions
from dusknet.model.settings import Settings
from dusknet.ops.augment import mask_boxes

BASE = Settings(width=96, height=64, channels=3, batch=16, max_batches=10, zoom=0.5)
CPU = torch.device("cpu")
CENTRED = np.array([[0.5, 0.5, 0.2, 0.2, 0]], np.float32)
WHOLE = np.array([[0.5, 0.5, 1, 1, 0]], np.float32)
BLACK = np.zeros((60, 60, 3), np.uint8)


@pytest.fixture
def load(tmp_path):
    def load(pictures, labels, iterations=range(1, 2), device=CPU, shard=UNSHARDED, **settings):
        paths = [Path(tmp_path, f"{number}.png") for number in range(len(pictures))]
        for picture, path in zip(pictures, paths, strict=True):
            Image.fromarray(picture).save(path)
        config = LoaderConfig(iterations, device, torch.float32, seed=0, shard=shard)
        data = LabelledImages(paths, labels)
        batches = load_detection_batches(data, replace(BASE, **settings), HeadOptions(), config)
        return [torch.cat(each).cpu() for each in zip(*batches, strict=True)]

    return load


def paint_boxes(seed):
    """Return black pictures of random sizes with a box in each channel, and their labels."""
    rng, pictures, labels = np.random.default_rng(seed), [], []
    for size in rng.integers(50, 200, (6, 2)):
        picture, boxes = np.zeros((*size[::-1], 3), np.uint8), []
        for channel in range(3):
            sides = rng.integers(size // 4, size // 2)
            (left, top), (right, bottom) = low, high = (
                (at := rng.integers(size - sides)),
                at + sides,
            )
            picture[top:bottom, left:right, channel] = 255
            boxes.append([*(low + high) / 2 / size, *sides / size, channel])
        pictures.append(picture)
        labels.append(np.array(boxes, np.float32))
    return pictures, labels


def count_boxes(truth):
    return truth[..., 0].count_nonzero(1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mosaic", [False, True])
@pytest.mark.parametrize("letter_box", [False, True])
def test_boxes_follow_their_pixels(load, monkeypatch, seed, mosaic, letter_box):
    monkeypatch.setattr(zoom, "_MIN_VISIBLE_AREA", 0)
    options = {"mosaic": mosaic, "letter_box": letter_box, "stretch": 0.1 * seed}
    images, truth = load(*paint_boxes(seed), range(seed, seed + 1), **options)
    used = truth[..., :1] > 0
    assert (used[:, :-1] >= used[:, 1:]).all() and not (truth * ~used).any()
    for channel in range(3):
        boxes = truth * (truth[..., 4:] == channel)
        fringe = torch.tensor([0, 0, 4 / 96, 4 / 64, 0]) * (boxes[..., :1] > 0)
        core, hull = (mask_boxes(boxes + sign * fringe, 64, 96)[:, 0] for sign in (-1, 1))
        painted = images[:, channel] > 0.75
        assert core.any() and painted[core].all()
        # A box of less than two pixels is dropped, although a line of it may show.
        thick = -torch.max_pool2d(-torch.nn.functional.pad(painted.float(), (1,) * 4), 3, 1) > 0
        assert hull[thick].all()


@pytest.mark.parametrize("shape", [(41, 30), (100, 140), (25, 90)])
@pytest.mark.parametrize("letter_box", [False, True])
def test_without_zoom_or_flip_an_image_is_the_input_of_inference(load, shape, letter_box):
    picture = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    images, _ = load([picture], [CENTRED], batch=1, zoom=0, flip=False, letter_box=letter_box)
    want = Resize.from_sizes(shape[::-1], (96, 64), letter_box).apply(to_input(picture, 3, CPU))
    # The host rounds colours to 8 bits.
    torch.testing.assert_close(images, want, atol=1 / 255, rtol=0)


@pytest.mark.parametrize("mosaic", [False, True])
def test_mixup_shows_two_scenes_with_the_boxes_of_both(load, mosaic):
    red, green = BLACK + np.uint8([255, 0, 0]), BLACK + np.uint8([0, 255, 0])
    labels = [WHOLE, WHOLE + np.float32([0, 0, 0, 0, 1])]
    options = {"batch": 200, "zoom": 0, "mixup_prob": 0.3, "mosaic": mosaic, "close_mosaic": 0.1}
    images, truth = load([red, green], labels, **options)
    is_blend = ((images[:, :2] - 0.5).abs() < 0.02).all(1) & (images[:, 2] < 0.02)
    for class_id in 0, 1:
        covered = mask_boxes(truth * (truth[..., 4:] == class_id), 64, 96)[:, 0]
        assert mosaic or covered[is_blend].all()  # A mosaic may drop a sliver's box.
    assert 0.1 < is_blend.flatten(1).any(1).float().mean() < 0.35

    _, closed = load([red, green], labels, range(10, 11), **options)
    assert (count_boxes(closed) == 1).all()


def test_stretch_changes_the_aspect_ratio_within_its_limit(load):
    _, truth = load([BLACK], [CENTRED], batch=300, zoom=0, stretch=0.2, letter_box=True)
    ratios = truth[:, 0, 2] * 96 / (truth[:, 0, 3] * 64)
    assert 1 / 1.47 < ratios.min() < 1 / 1.3 and 1.3 < ratios.max() < 1.47


def test_a_large_photo_keeps_its_detail_at_the_largest_zoom(load):
    stripes = np.zeros((640, 640, 3), np.uint8)
    stripes[:, np.arange(640) // 5 % 2 == 0] = 255  # A stripe is half a pixel of the input wide.
    images, _ = load([stripes], [CENTRED], letter_box=True, zoom=0.99)
    assert images[..., 28:36, 44:52].std((1, 2, 3)).max() > 0.25


def test_the_zoom_spans_its_range_and_keeps_the_aspect_ratio(load):
    _, truth = load([BLACK], [CENTRED], batch=200, letter_box=True)
    zooms = truth[:, 0, 2:4] * torch.tensor([96, 64]) / (0.2 * 64)
    torch.testing.assert_close(zooms[:, 0], zooms[:, 1])
    assert 0.49 < zooms.min() < 0.55 and 1.45 < zooms.max() < 1.51
    assert 0.08 < (truth[:, 0, :2] - 0.5).abs().max() < 0.12


def test_the_grey_is_not_recoloured(load):
    images, _ = load([BLACK], [CENTRED], mosaic=True, letter_box=True, exposure=3)
    assert (images * 255).round().unique().tolist() == [0, 128]


def test_slivers_are_dropped(load):
    _, truth = load([BLACK], [WHOLE], batch=100, mosaic=True, zoom=0)
    assert 0.1 <= truth[truth[..., 0] > 0][:, 2:4].prod(1).min() < 0.11
    _, truth = load([BLACK], [np.array([[0.5, 0.5, 0.5, 2 / 64, 0]], np.float32)], batch=100)
    assert 2 <= truth[truth[..., 0] > 0][:, 3].min() * 64 < 2.1 and count_boxes(truth).min() == 0


def test_the_capacity_is_less_than_four_of_the_most_crowded_image(load):
    labels = [CENTRED.repeat(count, 0) for count in [50, *[2] * 30, 0]]
    assert load([BLACK] * 32, labels, mosaic=True)[1].shape == (16, 56, 5)
    assert load([BLACK] * 32, labels)[1].shape == (16, 50, 5)


def test_an_overflowing_mosaic_leaves_out_images_with_their_boxes(load, monkeypatch):
    monkeypatch.setattr(zoom, "_choose_capacity", lambda *_: 2)
    monkeypatch.setattr(zoom, "_MIN_VISIBLE_AREA", 0)
    monkeypatch.setattr(zoom, "_MIN_BOX_PIXELS", 1)
    images, truth = load([BLACK], [WHOLE], mosaic=True)
    assert count_boxes(truth).max() == 2
    assert torch.equal(images[:, :1] < 0.25, mask_boxes(truth, 64, 96))


@pytest.mark.parametrize(
    "mix", [{"mosaic": True}, {"mosaic": True, "zoom": None}, {"mixup": 1, "zoom": None}]
)
def test_close_mosaic_depends_only_on_the_iteration(load, mix):
    images, truth = load([BLACK], [WHOLE], range(1, 11), close_mosaic=0.3, **mix)
    assert (count_boxes(truth).view(10, 16).amax(1) > 1).tolist() == [True] * 7 + [False] * 3
    resumed = load([BLACK], [WHOLE], range(7, 11), close_mosaic=0.3, **mix)
    torch.testing.assert_close(resumed, [images[6 * 16 :], truth[6 * 16 :]], atol=0, rtol=0)


def test_shards_make_up_the_whole_batch(load):
    pictures, labels = paint_boxes(0)
    labels[0] = NO_BOXES
    options = {"mosaic": True, "letter_box": True, "hue": 0.1, "blur": 1, "gaussian_noise": 9}
    parts = [load(pictures, labels, shard=Shard(rank, 2), **options) for rank in range(2)]
    whole = load(pictures, labels, **options)
    torch.testing.assert_close([*map(torch.cat, zip(*parts, strict=True))], whole)


def test_kernel_draws_what_pytorch_does(load, triton_device, monkeypatch):
    from dusknet.kernels.triton import render as kernels

    options = {"batch": 2, "width": 25, "height": 19, "mosaic": True, "letter_box": True}
    pictures, labels = paint_boxes(0)
    with launching(kernels._render):
        got = load(pictures, labels, device=triton_device, **options)
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    assert (got[0] == 0.5).any()
    torch.testing.assert_close(got, load(pictures, labels, **options), atol=1 / 255, rtol=0)
