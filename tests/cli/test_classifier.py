import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.projects import COLOURS, edit, write_classifier_project

import dusknet
from dusknet.formats.images import read_image
from dusknet.formats.video import VideoReader, VideoWriter

BLUE = "classification/blue/2.png"
LOG_LINE = (
    r"(?m)^(\d+), ([\d.]+): [\d.]+, [\d.]+ avg, 0.030000 rate, [\d.]+ seconds, (\d+) images, "
)


@pytest.fixture(scope="module")
def trained_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    write_classifier_project(folder)
    edit(folder / "c.cfg", "max_batches=60", "max_batches=300")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        dusknet.train("c.data", "c.cfg", seed=0, quiet=True, device="cpu")
    return folder


@pytest.fixture
def model(trained_folder, monkeypatch):
    monkeypatch.chdir(trained_folder)
    return "c.data c.cfg backup/c_final.weights"


@pytest.mark.parametrize("command", ["train", "trainm"])
def test_training(classifier_project, run, device, command):
    edit(classifier_project / "c.cfg", "[net]", "[net]\ncutmix=1\nangle=7\nlabel_smooth_eps=.1")
    result = run(f"classifier {command} c.data c.cfg -topk -dont_show -seed 0 -device {device}")
    assert (result.code, result.err) == (0, "")
    assert re.findall(LOG_LINE, result.out)[2] == ("3", "2.000", "24")
    assert " accuracy top1 = 1.000000" in result.out and Path("chart_c.png").exists()
    saved = {path.stem for path in Path("backup").glob("*.weights")}
    assert saved == {"c_best", "c_final", "c_last"}


@pytest.mark.parametrize("form", ["valid", "validcrop", "valid10", "validfull", "validmulti"])
def test_validation(model, run, device, form):
    result = run(f"classifier {form} {model} -t 2 -device {device}")
    assert result.out.splitlines()[-1] == "11: top 1: 1.000000, top 2: 1.000000"


def test_a_wrong_answer_counts(model, run):
    Path("swapped.txt").write_text("green\nred\nblue\n")
    Path("swapped.data").write_text("valid=list.txt\nlabels=swapped.txt\ntop=3\n")
    result = run("classifier valid swapped.data c.cfg backup/c_final.weights")
    assert result.out.splitlines()[-1] == "11: top 1: 0.333333, top 3: 1.000000"


def test_predict_in_both_dialects(model, run):
    assert re.search(r"\nblue: 0\.\d{6}\n$", run(f"classifier predict {model} {BLUE}").out)
    his = run(f"classifier predict {model} {BLUE} -t 9 -dialect pjreddie").out.splitlines()
    assert len(his) == 4 and re.fullmatch(r"\d\d\.\d\d%: blue", his[1])


def test_classify_has_a_fixed_data_file(model, run):
    Path("cfg").mkdir()
    Path("cfg/imagenet1k.data").write_text("names=labels.txt")
    assert run(f"classify c.cfg backup/c_final.weights {BLUE}").out.count(": 0.") == 3


def test_python(model):
    loaded = dusknet.load(*model.split()[1:], names="labels.txt")
    best, second = loaded.classify(BLUE, top=2)
    assert (best.name, best.class_id) == ("blue", 2) and best.confidence > 0.5 > second.confidence
    both = loaded.classify([Image.open("classification/red/0.png"), read_image(BLUE)])
    assert [[len(each), each[0].name] for each in both] == [[3, "red"], [3, "blue"]]
    with pytest.raises(dusknet.DusknetError, match="is not a detector"):
        loaded.detect(BLUE)


def test_label_and_test(model, run):
    assert run(f"classifier label {model}").out.split() == list(COLOURS) * 4
    path, *outputs = run(f"classifier test {model}").out.splitlines()[2].split("\t")
    assert path == BLUE and np.argmax([*map(float, outputs)]) == 2


def test_try_prints_statistics_then_outputs(model, run):
    lines = run(f"classifier try {model} {BLUE} 1").out.splitlines()
    assert [len(line.split()) for line in lines[:-2]] == [3] * 3 + [1] * (3 * 12 * 12)
    assert "layers 0 to 3" in run(f"classifier try {model} {BLUE} 4").err
    assert "is a directory" in run(f"classifier try {model} . 1").err


def test_video(model, run):
    with VideoWriter("in.avi", fps=10) as writer:
        for channel in 0, 0, 2, 2, 2:
            writer.write(np.full((64, 96, 3), np.eye(3)[channel] * 180 + 30, np.uint8))
    shown = re.findall(r"(?m)^([a-z]+): ", run(f"classifier demo {model} in.avi").out)
    assert shown == ["red"] * 2 + ["blue"] * 3
    result = run(f"classifier threat {model} in.avi -out_filename out.avi")
    threats = [*map(float, re.findall(r"threat: (.*)", result.out))]
    assert threats[1] < 0.05 and threats[2:] == pytest.approx([0.2, 0.36, 0.49], abs=0.05)
    assert len(list(VideoReader("out.avi"))) == 5
    assert "would be lost" in run(f"classifier demo {model} in.avi -out_filename in.avi").err
    assert "gone.avi: cannot be read" in run(f"classifier demo {model} gone.avi").err


def test_a_connected_layer_refuses_other_sizes(classifier_project, run):
    edit(classifier_project / "c.cfg", "[avgpool]", "[connected]\noutput=3")
    result = run("classifier validmulti c.data c.cfg")
    assert result.code == 1 and re.search(r"c.cfg:16: \[connected\] does not fit", result.err)


@pytest.mark.parametrize("key", ["zoom", "close_mosaic"])
def test_a_detectors_augmentation_is_refused(classifier_project, run, key):
    edit(classifier_project / "c.cfg", "[net]", f"[net]\n{key}=0.5")
    result = run("classifier train c.data c.cfg")
    assert result.code == 1 and f"c.cfg:2: {key} is only for detectors" in result.err


def test_a_detector_is_no_classifier(project, run):
    assert "is a detector" in run("classifier train obj.data net.cfg").err
