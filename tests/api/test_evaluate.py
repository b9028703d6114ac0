"""Scoring a model on a data set."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.projects import cfg_text

import dusknet
from dusknet.formats.boxes import Boxes
from dusknet.formats.model_file import read_model_file, write_model_file
from dusknet.inference.detector import Detector
from dusknet.project.split import take_fingerprints


@pytest.fixture
def colour_detector(project, monkeypatch):
    """Make every detector find the project's rectangles exactly: red as 0 and green as 1."""

    def find(pixels):
        rows, columns, channels = np.nonzero(pixels)
        box = [(columns.min() + 14) / 80, (rows.min() + 12) / 60, 28 / 80, 24 / 60]
        return Boxes(np.array([box]), np.ones(1), channels[:1], np.zeros(1), (80, 60))

    monkeypatch.setattr(Detector, "predict", lambda _, images, options: [*map(find, images)])


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["red", "green"], {"red": 1, "green": 1}),
        (None, {"red": 1, "green": 1}),
        (["green", "red"], {"red": 0, "green": 0}),
        (["Red", "blue"], {"red": 1, "green": 0}),
    ],
)
def test_classes_are_matched_by_name(colour_detector, names, wanted, caplog):
    report = dusknet.load("net.cfg", "net.weights", names).evaluate("obj.data")
    assert report.ap_by_class == report.ap50_by_class == wanted
    assert report.ap == report.ap50 == sum(wanted.values()) / 2 and report.images == 6
    assert ("which score 0: green" in caplog.text) == (names == ["Red", "blue"])


def test_a_data_set_with_other_classes_is_refused(project):
    with pytest.raises(dusknet.DusknetError, match="it has red, green, and the model has cat, dog"):
        dusknet.load("net.cfg", "net.weights", ["cat", "dog"]).evaluate(".")


def test_the_command_prints_the_report_and_only_reads_the_folder(colour_detector, run):
    before = sorted(Path("images").iterdir())
    result = run("evaluate net.cfg net.weights images -names obj.names -json scores.json")
    assert result.out.endswith("green  1.000  1.000\n\nAP 1.000, AP50 1.000 on 6 images\n")
    assert json.loads(Path("scores.json").read_text())["ap_by_class"] == {"red": 1, "green": 1}
    assert sorted(Path("images").iterdir()) == before
    assert "is not JSON" in run("evaluate net.cfg net.weights images -json list.txt").err


def test_out_writes_the_page_that_python_writes(colour_detector, run):
    result = run("evaluate net.cfg net.weights obj.data -names obj.names -out a/b -json s.json")
    assert result.out.endswith("best F1 is 1.000, at -thresh 0.5\nWrote a/b/report.html\n")
    figures = json.loads(Path("s.json").read_text())
    assert figures["ap_by_size"] == {"small": 1} and figures["label_issues"] == []
    assert [figures[key] for key in ("best_thresh", "f1", "precision", "recall")] == [0.5, 1, 1, 1]
    assert figures["confusion"][0] == {"label": "red", "predicted": "red", "count": 3}

    dusknet.load("net.cfg", "net.weights", "obj.names").evaluate("obj.data").save_html("own.html")
    page = Path("a/b/report.html").read_bytes()
    assert page.replace(b"net.weights", b"net.cfg") == Path("own.html").read_bytes()


def test_only_a_report_is_replaced(colour_detector, run):
    Path("report.html").write_text("<p>Mine")
    refused = run("evaluate net.cfg net.weights obj.data -out .")
    assert "would be lost" in refused.err and not refused.out
    assert Path("report.html").read_text() == "<p>Mine"
    assert "cannot be used as a folder" in run("evaluate net.cfg - obj.data -out list.txt").err
    assert [run("evaluate net.cfg - obj.data -out new.html").code for _ in range(2)] == [0, 0]
    assert Path("new.html").is_file()


def test_json_replaces_earlier_scores_among_the_data_but_no_other_file_there(colour_detector, run):
    command = "evaluate net.cfg net.weights images -names obj.names -json"
    assert [run(command, "images/scores.json").code for _ in range(2)] == [0, 0]
    Path("images/mine.json").write_text(mine := '{"model": "camera", "regions": []}')
    assert "is an input too" in run(command, "images/mine.json").err
    assert Path("images/mine.json").read_text() == mine


def test_the_json_path_is_settled_before_scoring(colour_detector, run):
    command = "evaluate net.cfg net.weights obj.data"
    assert run(f"{command} -json new/s.json").code == 0 and Path("new/s.json").is_file()
    for flags, cause in ("-out a -json a", "is a folder"), ("-out a.html -json a.html", "report"):
        refused = run(f"{command} {flags}")
        assert cause in refused.err and not refused.out


@pytest.mark.parametrize("flags", ["", "-json s.json", "-json s.json -out ."])
def test_two_models_scored_on_different_images_get_one_warning(colour_detector, run, flags):
    dusknet.load("net.cfg", "net.weights", "obj.names").save("all.safetensors")
    held_out = take_fingerprints([Path("images/0.png"), Path("images/1.png")])
    contents = replace(read_model_file("all.safetensors"), held_out=held_out)
    write_model_file("two.safetensors", contents)
    result = run(f"evaluate two.safetensors images -against all.safetensors {flags}")
    assert result.err.count("were scored on different images") == 1


def test_against_takes_a_report_in_python(colour_detector):
    model = dusknet.load("net.cfg", "net.weights")
    with pytest.raises(dusknet.DusknetError, match="takes a report from `evaluate`, not a Model"):
        model.evaluate("obj.data").save_html("report.html", against=model)


def test_against_scores_a_second_model(colour_detector, run):
    command = "evaluate net.cfg net.weights obj.data -json s.json -out . -against"
    dusknet.load("net.cfg", "net.weights", ["green", "red"]).save("swapped.safetensors")
    assert "swapped.safetensors\nClass" in run(command, "swapped.safetensors").out
    figures = json.loads(Path("s.json").read_text())
    assert (figures["ap"], figures["against"]["ap"]) == (1, 0)
    assert "Model A is ahead by <em>1.000 AP" in Path("report.html").read_text("utf-8")

    Path("later.weights").write_bytes(Path("net.weights").read_bytes())
    assert run(command, "later.weights").out.count("AP 1.000") == 2
    assert "has no weights" in run(command, "net.cfg").err
    Path("mean.cfg").write_text(cfg_text("[net] width=4 height=4 channels=3", "[avgpool]"))
    dusknet.load("mean.cfg").save("mean.safetensors")
    assert "cannot be compared" in run(command, "mean.safetensors").err


def test_a_dash_leaves_the_weights_random(colour_detector, run):
    result = run("evaluate net.cfg - obj.data")
    assert result.code == 0 and "the network's are random" in result.err and "AP50" in result.out
    assert "WEIGHTS or DATA is missing" in run("evaluate net.cfg obj.data").err


@pytest.mark.parametrize("data", ["c.data", "classification"])
@pytest.mark.parametrize(("names", "top1"), [("red green blue", 1), ("red blue green", 1 / 3)])
def test_a_classifier_gives_top_1_and_top_5(classifier_project, data, names, top1):
    """The network's outputs are the image's mean red, green and blue."""
    Path("mean.cfg").write_text(cfg_text("[net] width=4 height=4 channels=3", "[avgpool]"))
    report = dusknet.load("mean.cfg", names=names.split()).evaluate(data)
    assert report == dusknet.ClassifierReport(images=12, top1=top1, top5=1)
    assert str(report) == f"Top-1 {top1:.3f}, top-5 1.000 on 12 images"
