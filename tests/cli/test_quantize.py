"""`dusknet quantize`, and what the other commands make of its result."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.projects import edit, write_tiny_project

import dusknet
from dusknet import Network
from dusknet.project.quantize import images

SAMPLES = Path(__file__).parents[1] / "formats/samples"
QUANTIZE = "quantize net.cfg net.weights {} int8.safetensors -names obj.names".format


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The tiny project with enough images, and with enough filters to gain by int8."""
    monkeypatch.chdir(tmp_path)
    write_tiny_project(tmp_path, images=14)
    for _ in range(2):
        edit(Path("net.cfg"), "filters=8", "filters=32")
    edit(Path("net.cfg"), "mish", "leaky")
    Network.from_cfg("net.cfg").save_weights("net.weights")


def run_on_noise(*files):
    x = torch.rand(2, 3, 32, 64, generator=torch.Generator()) / 2
    return dusknet.load(*files, device="cpu")(x)[0]


def test_the_result_is_a_small_model_file_that_agrees_with_the_float_one(run):
    result = run(QUANTIZE("obj.data"))
    assert result.code == 0 and "2 of the 3 convolutions" in result.out + result.err
    assert re.search(r"Float: AP .* on 14 images\nint8:  AP .* on 14 images", result.out)
    assert Path("int8.safetensors").stat().st_size < Path("net.weights").stat().st_size / 2
    got, want = run_on_noise("int8.safetensors"), run_on_noise("net.cfg", "net.weights")
    assert 0 < (got - want).norm() < 0.02 * want.norm()
    assert dusknet.load("int8.safetensors").names == ["red", "green"]


def test_python_writes_the_same_file_and_draws_no_random_numbers(run):
    model, state = dusknet.load("net.cfg", "net.weights", "obj.names"), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model.quantize("obj.data").save("python.safetensors")
    assert torch.equal(torch.get_rng_state(), state) and run(QUANTIZE("obj.data")).code == 0
    assert Path("python.safetensors").read_bytes() == Path("int8.safetensors").read_bytes()


def test_other_commands_take_the_result(run):
    assert run(QUANTIZE("obj.data")).code == 0
    for line in "predict {} images/0.png", "evaluate {} obj.data", "export {} a.weights":
        assert run(line.format("int8.safetensors")).code == 0, line
    assert Path("a.weights").stat().st_size == Path("net.weights").stat().st_size
    torch.testing.assert_close(run_on_noise("a.cfg", "a.weights"), run_on_noise("int8.safetensors"))
    assert "train -model" in run("detector train obj.data a.cfg a.weights").err
    assert "int8 model already" in run("quantize int8.safetensors obj.data b.safetensors").err

    result = run("train images -model int8.safetensors -epochs 1 -names obj.names -out again")
    assert result.code == 0, result.err
    assert "int8" not in dusknet.load("again/model.safetensors").explain()


@pytest.mark.parametrize("data", ["photos", "photos/*.png", "photos.txt"])
def test_images_need_no_labels(run, data):
    shutil.copytree("images", "photos", ignore=shutil.ignore_patterns("*.txt"))
    Path("photos/3.png").write_text("This is no picture.")
    Path("photos.txt").write_text("\n".join(map(str, Path("photos").iterdir())))
    result = run(QUANTIZE(data))
    assert result.code == 0 and "3.png" in result.err
    assert "on 13 images" in result.out + result.err and "AP" not in result.out


def test_validation_images_are_not_calibrated_on(run, monkeypatch):
    lines = Path("list.txt").read_text().splitlines(keepends=True)
    Path("train.txt").write_text("".join(lines[:11]))
    Path("list.txt").write_text("".join(lines[11:]))
    edit(Path("obj.data"), "train=list.txt", "train=train.txt")
    result = run(QUANTIZE("obj.data"))
    assert "on 11 images" in result.out + result.err and "on 3 images" in result.out
    monkeypatch.setattr(images, "_MAX_IMAGES", 10)
    assert "on 10 images" in "".join(run(QUANTIZE("obj.data").replace("int8", "b"))[1:])


@pytest.mark.parametrize("data", ["set", "set/data.yaml"])
@pytest.mark.parametrize("labelled", ["", "0", "0 11 12 13", "11 12 13"])
def test_the_split_counts_and_the_labels_do_not(data, labelled):
    for number in range(14):
        folder = Path("set", "train" if number < 11 else "val")
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in "png", *(["txt"] if str(number) in labelled.split() else []):
            shutil.copy(f"images/{number}.{suffix}", folder)
    if data != "set":
        Path(data).write_text("train: train\nval: val\nnames: [red, green]\n")
    assert sorted(int(path.stem) for path in images.find_images(data)) == [*range(11)]


def test_a_missing_training_list_is_not_replaced_by_the_validation_list(run):
    edit(Path("obj.data"), "train=list.txt", "train=lost.txt")
    assert "lost.txt" in run(QUANTIZE("obj.data")).err and not Path("int8.safetensors").exists()


def test_a_recurrent_detector_is_calibrated_on_still_images():
    edit(Path("net.cfg"), "[net]", "[net]\ntime_steps=2")
    edit(Path("net.cfg"), "[maxpool]", "[crnn]\noutput=32\nhidden=8\nsize=1\n[maxpool]")
    assert "int8" in dusknet.load("net.cfg").quantize("images").engine.net.layers[3].extra_repr()


def test_binary_weights_stay_packed_beside_int8_ones(run):
    edit(Path("net.cfg"), "filters=32", "filters=32\nxnor=1")
    assert run(QUANTIZE("images")).code == 0
    assert "holds packed weights" in run("export int8.safetensors a.weights").err


@pytest.mark.parametrize(
    ("make_pixels", "cause"),
    [
        (lambda n: np.full((20, 20, 3), n, np.uint8), "0, besides 12 blank"),
        (lambda n: np.eye(20, k=n % 3, dtype=np.uint8) * 255, "3"),
    ],
)
def test_too_few_usable_images_are_refused(run, make_pixels, cause):
    Path("photos").mkdir()
    for number in range(12):
        Image.fromarray(make_pixels(number)).save(f"photos/{number}.png")
    result = run(QUANTIZE("photos"))
    assert (
        result.code == 1
        and f"photos: has too few distinct images to calibrate on ({cause})" in result.err
    )
    assert not Path("int8.safetensors").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a.safetensors obj.data a.safetensors", "a.safetensors"),
        ("a.safetensors obj.data a.onnx", "ends in .safetensors"),
        ("a.safetensors absent b.safetensors", "absent: does not exist"),
        ("a.safetensors clip.mp4 b.safetensors", "is a video"),
        ("a.safetensors images/0.png images/1.png b.safetensors", "glob in quotes"),
        ("net.cfg obj.data b.safetensors", "WEIGHTS or DATA is missing"),
    ],
)
def test_mistakes_lose_nothing(run, line, cause):
    dusknet.load("net.cfg", "net.weights").save("a.safetensors")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    result = run(f"quantize {line}")
    assert result.code and cause in result.err and "Calibrated" not in result.out + result.err
    assert before == {path: path.read_bytes() for path in Path().glob("*.*")}


def test_weights_that_give_nan_are_refused(run):
    net = Network.from_cfg("net.cfg")
    net.layers[0].norm.variance.fill_(np.nan)
    with pytest.raises(dusknet.DusknetError, match="NaN"):
        net.save_weights("nan.weights")
        dusknet.load("net.cfg", "nan.weights").quantize("images")


def test_version_2_of_the_packed_weights_still_opens():
    cfg, weights, packed = (SAMPLES / f"int8.{end}" for end in ("cfg", "weights", "v2.packed"))
    torch.testing.assert_close(run_on_noise(cfg, packed), run_on_noise(cfg, weights))


def test_a_trained_detector_keeps_its_accuracy(reference_data, monkeypatch):
    monkeypatch.chdir(reference_data / "data")
    files = (f"models/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights"))
    model = dusknet.load(*files, "coco/coco.data", device="cpu")
    before, after = (x.evaluate("coco/coco.data") for x in (model, model.quantize("coco/images")))
    assert after.ap50 > before.ap50 - 0.04  # On 40 photos, one box can move it by 0.01.
