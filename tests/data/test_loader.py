from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.launches import launching

from dusknet import DusknetError
from dusknet.data import cache
from dusknet.data.augment import render
from dusknet.data.datasets import read_labelled_images
from dusknet.data.loader import LoaderConfig, load_detection_batches
from dusknet.data.shard import UNSHARDED, Shard
from dusknet.model.layers.head import HeadOptions
from dusknet.model.settings import Settings
from dusknet.ops.augment import mask_boxes

BASE = Settings(width=96, height=64, channels=3, batch=16, max_batches=1000)
CPU = torch.device("cpu")
LAYOUTS = [{}, {"letter_box": True}, {"mixup": True}, {"mosaic": True, "mosaic_bound": True}]


def batches(
    count=1, *, head=None, device=CPU, seed=0, cache_bytes=None, shard=UNSHARDED, **settings
):
    data = read_labelled_images(Path("list.txt"), 2)
    made = load_detection_batches(
        data,
        replace(BASE, **settings),
        head or HeadOptions(jitter=0.3, resize=1.5),
        LoaderConfig(range(1, count + 1), device, torch.float32, seed, cache_bytes, shard),
    )
    return [(images.cpu(), truth.cpu()) for images, truth in made]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_move_with_their_pixels(project, layout):
    for images, truth in batches(4, **layout):
        assert truth[..., 0].count_nonzero() >= len(truth) // 2
        for class_id in 0, 1:  # Class 0 is painted in channel 0, and class 1 in channel 1.
            boxes = truth * (truth[..., 4:] == class_id)
            fringe = torch.tensor([0, 0, 8 / 96, 8 / 64, 0]) * (boxes[..., :1] > 0)
            core, hull = (mask_boxes(boxes + sign * fringe, 64, 96)[:, 0] for sign in (-1, 1))
            painted = images[:, class_id] > 0.3
            assert painted[core].float().mean() > 0.995
            # A box of less than a pixel is dropped, although a line of it may show.
            wide = painted & painted.roll(1, 1) & painted.roll(1, 2)
            assert hull[wide].float().mean() > 0.995


@pytest.mark.parametrize(
    ("layout", "recorded"),
    [
        (LAYOUTS[0], (0.081921, 39.52713)),
        (LAYOUTS[1], (0.078876, 39.05207)),
        (LAYOUTS[2], (0.070481, 102.7644)),
        (LAYOUTS[3], (0.087230, 236.1921)),
    ],
)
def test_a_seed_gives_the_batch_that_earlier_versions_gave(project, layout, recorded):
    ((images, truth),) = batches(hue=0.1, exposure=1.5, blur=9, **layout)
    # The running sum makes the checksum depend on the order of the boxes.
    checksums = images.mean().item(), truth.cumsum(1).sum().item()
    assert checksums == pytest.approx(recorded, abs=5e-4)


def test_without_augmentation_an_image_is_only_resized(project):
    Path("list.txt").write_text("images/0.png")
    ((images, truth),) = batches(head=HeadOptions(jitter=0), flip=False, width=80, height=60)
    class_id, *box = map(float, Path("images/0.txt").read_text().split())
    torch.testing.assert_close(truth[3, 0], torch.tensor([*box, class_id]))
    torch.testing.assert_close(images[:, :1], mask_boxes(truth, 60, 80).float())


def test_letter_box_keeps_the_aspect_ratio(project):
    ((_, truth),) = batches(head=HeadOptions(jitter=0), letter_box=True, width=200)
    torch.testing.assert_close(
        truth[:, 0, 2] * 200 / (truth[:, 0, 3] * 64), torch.full((16,), 28 / 24)
    )


def test_half_of_the_images_are_flipped(project):
    Path("list.txt").write_text("images/0.png")
    ((_, truth),) = batches(head=HeadOptions(jitter=0), batch=200)
    positions, counts = truth[:, 0, 0].unique(return_counts=True)
    assert positions.sum() == pytest.approx(1) and counts.min() > 70


def test_no_box_is_dropped_however_many(project):
    Path("images/0.txt").write_text("".join(f"0 0.{n} 0.5 0.2 0.2\n" for n in range(300, 600)))
    Path("list.txt").write_text("images/0.png")
    ((_, truth),) = batches(head=HeadOptions(jitter=0), mixup=True)
    assert set(truth[..., 0].count_nonzero(1).tolist()) == {300, 600}


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], {"channels": 1}])
def test_kernel_draws_what_pytorch_does(project, triton_device, monkeypatch, layout):
    from dusknet.kernels.triton import render as kernels

    for number in range(6):
        colours = Image.fromarray(torch.randint(256, (4, 5, 3), dtype=torch.uint8).numpy())
        colours.resize((50 + 9 * number, 41), Image.Resampling.BICUBIC).save(f"images/{number}.png")
    options = {"batch": 4, "width": 37, "height": 29, "hue": 0.4, "saturation": 2, "exposure": 2}
    with launching(kernels._render):
        ((got, got_truth),) = batches(device=triton_device, **options, **layout)
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    ((want, want_truth),) = batches(**options, **layout)
    assert torch.equal(got_truth, want_truth)
    # The host rounds colours to 8 bits.
    assert (got - want).abs().max() < 1 / 255


@pytest.mark.parametrize("option", [{"blur": 1}, {"blur": 9}, {"gaussian_noise": 20}])
def test_degrading_changes_some_images_and_no_box(project, device, option):
    ((original, truth),), ((degraded, same_truth),) = (
        batches(device=device),
        batches(device=device, **option),
    )
    changed = (original - degraded).abs().amax((1, 2, 3)) > 0.01
    assert changed.any() and not changed.all() and torch.equal(truth, same_truth)


def test_batches_depend_on_the_seed_and_not_on_the_cache(project):
    def pixels(**options):
        return torch.cat([images for images, _ in batches(8, **options)])

    assert torch.equal(pixels(), pixels(cache_bytes=0))
    assert not torch.equal(pixels(), pixels(seed=1))


def test_random_changes_the_size_every_ten_iterations(project):
    made = batches(200, head=HeadOptions(random=1), batch=1, max_batches=200, resize_step=8)
    sizes = [tuple(images.shape[2:]) for images, _ in made]
    assert sizes[0] == sizes[-1] == sizes[-90] == max(sizes) == (96, 144)
    assert len(set(sizes)) > 3 and min(sizes) < (64, 96)
    assert all(size == sizes[i // 10 * 10] and size[0] % 8 == 0 for i, size in enumerate(sizes))


def test_one_unreadable_image_is_named_once_and_survived(project, caplog):
    Path("images/2.png").write_bytes(b"rubbish")
    assert len(batches(5)) == 5
    assert [m for m in caplog.messages if "2.png" in m] == caplog.messages[:1] != []


def test_mostly_unreadable_images_end_the_run(project):
    for image in Path("images").glob("*.png"):
        image.write_bytes(b"rubbish")
    with pytest.raises(DusknetError, match="most other training images"):
        batches(5)


@pytest.mark.parametrize("layout", [*LAYOUTS, {"blur": 1, "gaussian_noise": 20}])
def test_shards_make_up_the_whole_batch(project, layout):
    (whole,) = batches(**layout)
    parts = [batches(shard=Shard(rank, 4), **layout)[0] for rank in range(4)]
    torch.testing.assert_close([*map(torch.cat, zip(*parts, strict=True))], list(whole))


def test_a_process_decodes_only_its_shard(project, monkeypatch):
    decoded, read = [], cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda path: decoded.append(path) or read(path))
    batches(5, shard=Shard(3, 16), cache_bytes=0)
    assert len(decoded) == 5


def test_images_that_fit_stay_on_the_device(project, triton_device, monkeypatch):
    """The sources have several sizes, and one is unreadable."""
    for number in range(5):
        Image.open(f"images/{number}.png").resize((50 + number, 40)).save(f"images/{number}.png")
    Path("images/5.png").write_text("no picture")
    options = {"device": triton_device, "batch": 4, "width": 16, "height": 8, "mosaic": True}
    streamed = batches(16, cache_bytes=0, **options)
    gathers, gather = [], render._gather
    monkeypatch.setattr(render, "_gather", lambda *each: gathers.append(each) or gather(*each))
    torch.testing.assert_close(batches(16, **options), streamed, atol=0, rtol=0)
    assert len(gathers) < 12
