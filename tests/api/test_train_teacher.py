"""`dusknet train` with a teacher, and with the binary preset, which starts from a float twin."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.projects import ALIGNED_CFG, TINY_CFG
from support.runs import before_steps, spawn

import dusknet
from dusknet.formats.model_file import read_model_file
from dusknet.model.layers.base import INPUT
from dusknet.model.loading import load_with_contents
from dusknet.project.float_twin import is_float_twin
from dusknet.project.presets import open_template
from dusknet.tasks.distillation import _find_features

STUDENT = "train photos -model narrow.cfg -seed 1 -teacher"
BINARY = "train photos -model binary -size 64 -seed 1 -nogpu"


@pytest.fixture
def teacher(photos):
    Path("narrow.cfg").write_text(ALIGNED_CFG.replace("filters=16", "filters=8"))
    return dusknet.train("photos", model="aligned.cfg", epochs=1, out="my #1", quiet=True)


@pytest.fixture
def tiny_presets(photos, monkeypatch):
    """Stand-ins for `small` and `binary`, in which one convolution differs."""
    layer = "[convolutional]\nbatch_normalize=1\nfilters=16\nsize=3\npad=1\nactivation=swish"
    assert layer in ALIGNED_CFG
    xnor = f"{layer.replace('swish', 'linear')}\nxnor=1\n[shortcut]\nfrom=-2"
    binary = ALIGNED_CFG.replace(layer, xnor).replace("[net]", "[net]\nbinarize_after=0.3")
    (folder := photos.parent / "presets").mkdir()
    (folder / "small.cfg").write_text(ALIGNED_CFG)
    (folder / "binary.cfg").write_text(binary)
    monkeypatch.setattr("dusknet.project.presets._PRESET_FOLDER", folder)
    monkeypatch.setattr("dusknet.project.recipe._freeze_first_layers", lambda *_: None)


def build(preset, **options):
    with open_template(preset, **options) as cfg:
        return dusknet.Network.from_cfg(cfg)


def test_a_student_learns_what_only_its_teacher_knows(photos, device):
    options = {"device": device, "seed": 1, "quiet": True}
    path = dusknet.train("photos", model="aligned.cfg", epochs=200, **options)
    cfg = read_model_file(path).cfg.replace("[net]", f"[net]\nteacher={path}")
    Path("student.cfg").write_text(cfg.replace("filters=16", "filters=24"))
    net = dusknet.Network.from_cfg("student.cfg").to(device)
    trainer = dusknet.Trainer(net)
    pixels = [Image.open(f"photos/train/{n}.png").resize((64, 64)) for n in range(4)]
    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
    for _ in range(150):
        trainer.step(images, torch.zeros(4, 1, 5))  # These labels say that there is no object.
    teacher, _ = load_with_contents(path)
    with torch.no_grad():
        got, want = (x.decode(x.cpu().eval()(images)) for x in (net, teacher))
    scores, wanted = (each.class_probabilities.flatten() for each in (got, want))
    assert np.corrcoef(scores, wanted)[0, 1] > 0.9 and scores.max() > 0.02


def test_the_model_does_not_depend_on_its_teacher(teacher, run):
    assert run(STUDENT, teacher, "-epochs", 2).code == 0
    assert [*Path("runs").rglob("*.safetensors")] == [Path("runs/photos/model.safetensors")]
    shutil.rmtree(teacher.parent)
    for name in "model.safetensors", "model.cfg":
        assert run(f"train photos -model runs/photos/{name} -epochs 1").code == 0


def test_fine_tuning_a_model_file_ignores_the_teacher_in_its_cfg(photos, run):
    Path("student.cfg").write_text(ALIGNED_CFG.replace("[net]", "[net]\nteacher=gone.safetensors"))
    result = run("train photos -model student.cfg")
    assert "student.cfg:" in result.err and "gone.safetensors does not exist" in result.err
    dusknet.load("student.cfg", names="photos/obj.names").save("student.safetensors")
    assert run("train photos -model student.safetensors -epochs 1").code == 0


def test_the_same_command_resumes_exactly(teacher, run, monkeypatch):
    flags = teacher, "-epochs", 6, "-nogpu"
    assert run(STUDENT, *flags, "-out", "whole").code == 0
    with monkeypatch.context() as patch:
        before_steps(patch, lambda t, _: t.iteration == 4 and signal.raise_signal(signal.SIGINT))
        assert run(STUDENT, *flags).code == 130
    shutil.copytree("runs/photos", "stale")
    shutil.move("runs/photos", "moved")
    assert "going on after iteration 5" in run(STUDENT, *flags, "-out", "moved").err
    got, wanted = (Path(each, "model.safetensors") for each in ("moved", "whole"))
    assert got.read_bytes() == wanted.read_bytes()
    shutil.copy(got, teacher)
    assert "have changed since" in run(STUDENT, *flags, "-out", "stale").err


def test_unlabelled_images_join_in_but_copies_of_validation_images_do_not(teacher, run):
    shutil.copytree("photos/valid", "more")
    with Image.open("more/0.png") as image:
        image.resize((2 * image.width, 2 * image.height)).save("more/original.jpg", quality=90)
    result = run(STUDENT, teacher, "-unlabelled", "more", "-epochs", 1)
    assert result.code == 1 and "more: holds only copies of the data set's own" in result.err
    for number in range(3):
        Image.open(f"more/{number}.png").rotate(90).save(f"more/turned_{number}.png")
    Path("more/broken.png").write_bytes(b"")
    shutil.copy(teacher, "teacher.safetensors")
    flags = "teacher.safetensors -unlabelled more -epochs 4 -nogpu -gpus 0,1"
    with spawn(f"{STUDENT} {flags}") as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "broken.png" in err
    assert "the teacher labelled: 3" in out and "4 epochs (9 iterations)" in out


def test_unlabelled_images_that_are_of_no_use_are_reported(teacher, run):
    Path("more").mkdir()
    Path("more/broken.png").write_bytes(b"")
    assert "no new image that can be read" in run(f"{BINARY} -unlabelled more").err
    assert not Path("runs").exists()
    Image.new("RGB", (40, 30), "green").save("more/empty.png")
    model = dusknet.load(teacher)
    model.thresh = 1
    model.save("blind.safetensors")
    assert "found no object" in run(f"{STUDENT} blind.safetensors -unlabelled more -epochs 1").err


def test_a_classifier_takes_a_teacher_and_unlabelled_images(classifier_project, run):
    options = {"model": "c.cfg", "epochs": 20, "seed": 1, "quiet": True}
    teacher = dusknet.train("classification", **options)
    Path("more").mkdir()
    Image.new("RGB", (20, 20), "red").save("more/0.png")
    Path("c.cfg").write_text(Path("c.cfg").read_text().replace("size=3", "size=3\npad=1"))
    student = dusknet.train("classification", teacher=teacher, unlabelled="more", **options)
    assert dusknet.load(student).classify("more/0.png")[0].name == "red"
    assert read_model_file(student).weights != read_model_file(teacher).weights


@pytest.mark.parametrize(
    ("cfg", "cause"),
    [
        (TINY_CFG, "only with assigner=task_aligned"),
        (
            ALIGNED_CFG.replace("stride=2", "stride=1", 1),
            "grids of 16 x 16 x 1 (columns x rows x anchors), but its teacher",
        ),
        (ALIGNED_CFG.replace("channels=3", "channels=1"), "the teacher takes only 64 x 64 x 3"),
    ],
    ids=["loss", "stride", "channels"],
)
def test_a_student_that_does_not_fit_is_refused(teacher, run, cfg, cause):
    Path("narrow.cfg").write_text(cfg)
    result = run(STUDENT, teacher)
    assert result.code == 1 and cause in result.err


def test_a_teacher_that_does_not_fit_is_refused(teacher, run):
    assert "is not a model file" in run(STUDENT, "large").err
    assert "need a teacher" in run("train photos -unlabelled images").err
    Path("photos/obj.names").write_text("blue\nred\n")
    error = run(STUDENT, teacher).err
    assert "class 0 is 'red' in this teacher, but 'blue' in" in error
    assert "of the same classes, in the same order" in error
    dusknet.load("narrow.cfg").save("nameless.safetensors")
    assert "has no class names" in run(STUDENT, "nameless.safetensors").err
    assert not Path("runs").exists()


def test_a_teacher_in_the_cfg_is_found_beside_it_and_checked(teacher, run):
    cfg = read_model_file(teacher).cfg.replace("[net]", "[net]\nteacher=model.safetensors")
    (path := teacher.with_name("student.cfg")).write_text(cfg)
    assert run("train photos -epochs 1 -model", path).code == 0
    Path("photos/obj.names").write_text("blue\nred\n")
    assert "in the same order" in run("train photos -model", path).err
    Path("photos/obj.data").write_text("train = photos/train.txt\nnames = photos/obj.names\n")
    Path("photos/train.txt").write_text("train/0.png\n")
    assert "in the same order" in run("detector train photos/obj.data", path).err


def test_binary_trains_its_twin_once_and_is_saved_packed(tiny_presets, run, monkeypatch):
    uses_real_weights = {}

    def watch(trainer, _):
        if (layer := trainer.net.layers[3]).binary_weights:
            uses_real_weights[trainer.iteration] = layer.get_effective_weight() is layer.weight
            if trainer.iteration == 2:
                signal.raise_signal(signal.SIGINT)

    before_steps(monkeypatch, watch)
    first, second = (run(f"{BINARY} -epochs 20") for _ in range(2))
    assert (first.code, second.code) == (130, 0)
    assert "Model: small" in first.out and "Model: small" not in second.out
    assert uses_real_weights[2] and not uses_real_weights[14]

    packed, trainable = (f"runs/photos/{name}.safetensors" for name in ("model", "trainable"))
    assert Path(packed).stat().st_size < Path(trainable).stat().st_size - 8000
    x = torch.rand(1, 3, 64, 64)
    assert torch.equal(*(dusknet.load(each, device="cpu")(x)[0] for each in (packed, trainable)))
    assert run(f"train photos -model {trainable} -epochs 1").code == 0


def test_a_teacher_with_the_same_convolutions_serves_as_the_twin(
    tiny_presets, teacher, run, monkeypatch
):
    filters = []
    before_steps(monkeypatch, lambda t, _: filters.append(t.net.layers[3].weight.detach().clone()))
    assert "Model: small" not in run(f"{BINARY} -epochs 1 -teacher", teacher).out
    assert torch.equal(filters[0], load_with_contents(teacher)[0].layers[3].weight)


def test_the_presets_fit_each_other():
    nano, small, binary = map(build, ["nano", "small", "binary"])
    assert is_float_twin(small, binary) and not is_float_twin(nano, binary)
    assert is_float_twin(*(build(each, as_classifier=True) for each in ("small", "binary")))
    features = [_find_features(each, small.shapes[INPUT]) for each in (nano, small, binary)]
    assert [*features[1].values()] == [15, 23, 37, 53, 59, 65]
    assert features[0].keys() == features[1].keys() == features[2].keys()
    for index, layer in binary.convolutions.items():
        assert not layer.options.xnor or binary.layers[index + 1].is_simple_sum
