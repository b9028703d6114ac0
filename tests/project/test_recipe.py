"""What `dusknet train` chooses for a data set and a machine."""

from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from dusknet.formats.cfg import parse_cfg
from dusknet.model.settings import read_settings
from dusknet.project.dataset import Dataset
from dusknet.project.presets import open_template
from dusknet.project.recipe import RecipeOptions, choose_precision, make_recipe
from dusknet.project.template import load_template


@pytest.fixture(scope="module")
def nano():
    with open_template("nano") as path:
        return load_template(path)


@pytest.fixture
def choose(nano, tmp_path):
    def choose(photo_size, box=0.2, device="cuda", world_size=1, **options):
        Image.new("L", photo_size).save(photo := tmp_path / "photo.png")
        labels = {photo: np.array([[0.5, 0.5, box, box, 0]], np.float32)}
        data = Dataset(task="detector", names=["a"], train=[photo] * 400, valid=[], labels=labels)
        wanted = RecipeOptions(model="nano", **options)
        recipe = make_recipe(nano, data, wanted, torch.device(device), world_size)
        choose.sections = parse_cfg(recipe.cfg, "")
        return read_settings(choose.sections[0])

    return choose


@pytest.mark.parametrize(
    ("photo_size", "box", "size"),
    [
        ((1000, 1000), 0.2, (512, 512)),
        ((1920, 1080), 0.2, (512, 288)),
        ((1000, 1000), 0.01, (768, 768)),
        ((128, 128), 0.01, (192, 192)),
    ],
)
def test_the_input_follows_the_photos_and_their_objects(choose, photo_size, box, size):
    settings = choose(photo_size, box)
    assert (settings.width, settings.height) == size


def test_what_the_user_asks_for_stands(choose):
    settings = choose((1920, 1080), device="cpu", size=416, epochs=2)
    assert (settings.width, settings.height) == (416, 416)
    assert settings.max_batches * settings.batch == 800 and settings.burn_in == 10


def test_a_cpu_gets_a_larger_input_if_it_has_more_time(choose):
    widths = [choose((999, 999), device="cpu", minutes=each).width for each in (0.01, 1e4)]
    assert widths[0] < widths[1] == 512


@pytest.mark.parametrize(
    ("options", "mixup_prob"),
    [
        ({"device": "cpu", "minutes": 1e4}, 0),
        ({"device": "cpu", "epochs": 9}, 0.25),
        ({"minutes": 1}, 0.25),
    ],
)
def test_the_first_layers_are_frozen_and_a_short_cpu_run_has_no_mixup(choose, options, mixup_prob):
    assert choose((640, 480), **options).mixup_prob == mixup_prob
    assert [i for i, s in enumerate(choose.sections[1:]) if "stopbackward" in s.values] == [2]


def test_a_cpu_that_is_short_of_time_freezes_most_of_nanos_backbone(choose):
    choose((640, 480), device="cpu", minutes=0.1)
    assert [i for i, s in enumerate(choose.sections[1:]) if "stopbackward" in s.values] == [30]


@pytest.mark.parametrize(("photo_size", "side"), [((32, 32), 160), ((640, 480), 224)])
def test_a_classifier_is_smaller_for_tiny_photos(tmp_path, photo_size, side):
    Image.new("L", photo_size).save(photo := tmp_path / "photo.png")
    data = Dataset(task="classifier", names=["a", "b"], train=[photo], valid=[], classes={photo: 0})
    with open_template("nano", as_classifier=True) as path:
        recipe = make_recipe(load_template(path), data, RecipeOptions(), torch.device("cuda"), 1)
    assert read_settings(parse_cfg(recipe.cfg, "")[0]).width == side


@pytest.mark.parametrize(("has_bf16", "on_a_cpu"), [(True, "small"), (False, "nano")])
def test_the_default_preset_suits_the_task_and_the_device(has_bf16, on_a_cpu, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    cases = product(["detector", "classifier"], map(torch.device, ["cpu", "cuda"]))
    assert [RecipeOptions().choose_model(*case) for case in cases] == [
        on_a_cpu,
        "small",
        "small",
        "large",
    ]
    assert RecipeOptions(epochs=3).choose_model("detector", torch.device("cpu")) == "small"


@pytest.mark.parametrize(
    ("preset", "device", "is_native", "precision"),
    [
        ("small", "cpu", True, "bf16"),
        ("small", "cpu", False, None),
        ("small", "cuda", True, None),
        ("nano", "cpu", True, None),
        ("tiny", "cpu", True, None),
    ],
)
def test_a_cpu_uses_bf16_only_where_it_is_faster(preset, device, is_native, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    with open_template(preset) as path:
        assert choose_precision(load_template(path).net, torch.device(device)) == precision


def test_the_batch_divides_among_the_processes(choose):
    assert choose((640, 480), world_size=3).batch == 18
