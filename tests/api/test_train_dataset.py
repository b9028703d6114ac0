"""`dusknet train DATA`: from a folder of labelled photos to a model file."""

import re
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.projects import ALIGNED_CFG, TINY_CFG
from support.runs import before_steps, spawn

import dusknet
from dusknet.errors import DusknetError
from dusknet.formats.model_file import read_model_file
from dusknet.training import time_limit
from dusknet.training.trainer import Trainer

TRAIN = "train photos -model aligned.cfg -seed 1"


def read_tree(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_folder_becomes_a_model_that_the_printed_command_runs(photos, run, device):
    before = read_tree(photos)
    result = run(f"{TRAIN} -epochs 200 -device {device}")
    assert result.code == 0 and result.err == ""
    assert read_tree(photos) == before
    assert "2 classes, with 6 images to train on and 6 to score" in result.out
    assert "at 64 x 64, in batches of 4, for 200 epochs (300 iterations)" in result.out

    report = dusknet.load("runs/photos/model.safetensors", device=device).evaluate("photos")
    assert report.ap50 > 0.9 and str(report) in result.out
    assert not list(Path("runs").rglob("*.weights"))
    assert read_model_file("runs/photos/model.safetensors").thresh == 0.25  # Six boxes are too few.
    command = result.out.rpartition("  dusknet ")[2].replace("PHOTOS", "photos/valid images/1.png")
    predicted = run(command)
    assert re.search(r"0.png: \d red\n", predicted.out)
    assert len(list(Path("predictions").rglob("*.jpg"))) == 7


def test_the_best_validation_gives_the_report_and_the_threshold(photos, run, monkeypatch):
    monkeypatch.setattr("dusknet.metrics.detection_errors.MIN_TRUTHS", 6)
    result = run(f"{TRAIN} -epochs 140 -nogpu")
    model = dusknet.load("runs/photos/model.safetensors", device="cpu")
    report = model.evaluate("photos")
    assert model.thresh == report.best_thresh != 0.25
    assert f"Its default threshold is {model.thresh}," in result.out
    assert f"Open {Path('runs/photos/report.html')} to see" in result.out
    page = Path("runs/photos/report.html").read_text("utf-8")
    assert f"<b>{report.ap:.3f}</b> AP<" in page and f"-thresh {model.thresh:.2f}" in page


def test_a_failure_of_the_report_does_not_lose_the_model(photos, run, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr("dusknet.metrics.detection_errors._tabulate", fail)
    result = run(f"{TRAIN} -epochs 1")
    assert result.code == 0 and "the model is saved, but its report is not: no room" in result.err
    assert dusknet.load("runs/photos/model.safetensors").thresh == 0.25


def test_the_same_command_resumes_exactly(photos, run, monkeypatch):
    whole = run(f"{TRAIN} -epochs 8 -nogpu -out whole")
    with monkeypatch.context() as patch:
        before_steps(patch, lambda t, _: t.iteration == 5 and signal.raise_signal(signal.SIGINT))
        assert run(f"{TRAIN} -epochs 8 -nogpu").code == 130
    assert not Path("runs/photos/model.safetensors").exists()

    unfinished = read_tree("runs/photos")
    refused = run(f"{TRAIN} -epochs 9 -nogpu -out runs/photos")
    assert refused.code == 1 and "holds an unfinished run of `dusknet train" in refused.err
    assert "Folder: runs/photos_2\n" in run(f"{TRAIN} -epochs 1 -nogpu").out
    assert read_tree("runs/photos") == unfinished

    resumed = run(f"{TRAIN} -epochs 8 -nogpu")
    assert (whole.code, resumed.code) == (0, 0) and "going on after iteration 6" in resumed.err
    got, wanted = (Path(each, "model.safetensors") for each in ("runs/photos", "whole"))
    assert got.read_bytes() == wanted.read_bytes()


@pytest.mark.parametrize("change", ["split", "label", "cfg"])
def test_a_run_is_not_resumed_on_other_inputs(photos, run, monkeypatch, change):
    with monkeypatch.context() as patch:
        before_steps(patch, lambda t, _: t.iteration == 1 and signal.raise_signal(signal.SIGINT))
        assert run(f"{TRAIN} -epochs 3").code == 130
    unfinished = read_tree("runs/photos")
    if change == "split":
        for file in list(photos.glob("train/0.*")):
            file.rename(photos / f"valid/moved{file.suffix}")
    elif change == "label":
        (photos / "train/0.txt").write_text("1 0.5 0.5 0.2 0.2")
    else:
        Path("aligned.cfg").write_text(ALIGNED_CFG.replace("rate=0.02", "rate=0.01"))
    assert "have changed since" in run(f"{TRAIN} -epochs 3 -out runs/photos").err
    assert "Folder: runs/photos_2\n" in run(f"{TRAIN} -epochs 3").out
    assert read_tree("runs/photos") == unfinished


def test_a_running_run_keeps_its_folder(photos, monkeypatch):
    train = partial(dusknet.train, "photos", model="aligned.cfg", epochs=1, quiet=True)
    others = []

    def start_another(*_):
        patch.undo()
        with pytest.raises(DusknetError, match="in use by another run"):
            train(out="runs/photos")
        others.append(train())

    with monkeypatch.context() as patch:
        before_steps(patch, start_another)
        assert train().parent == Path("runs/photos")
    assert [model.parent for model in others] == [Path("runs/photos_2")]


def test_a_start_that_fails_leaves_its_folder_free(photos, run, monkeypatch):
    def fail(*_, **__):
        raise DusknetError("cannot download")

    monkeypatch.setattr("dusknet.model.network.load_pretrained", fail)
    assert "cannot download" in run("train photos -model nano -out here").err
    assert run(f"{TRAIN} -epochs 1 -out here").code == 0


def test_evaluate_leaves_out_the_training_images_of_an_unsplit_folder(photos):
    path = dusknet.train("images", model="aligned.cfg", epochs=1, quiet=True)
    held_out = (path.parent / "valid.txt").read_text().splitlines()
    shutil.copytree("images", "moved")
    assert dusknet.load(path).evaluate("moved").images == len(held_out) < 6
    assert dusknet.load(path).evaluate("photos/valid").images == 6


def test_a_split_with_copies_on_both_sides_gets_a_warning(photos, run):
    shutil.copy(photos / "train/2.png", photos / "valid")
    assert "because 1 of the 6 validation images" in run(f"{TRAIN} -epochs 1").err


def test_the_model_file_keeps_no_trace_of_the_time_limit_for_fine_tuning(photos, run, no_download):
    assert run("train photos -model nano -size 64 -minutes 0.01 -nogpu -out short").code == 0
    assert "stopbackward" in Path("short/model.cfg").read_text()
    assert run("new photos -from short/model.safetensors").code == 0
    cfg = (photos / "photos.cfg").read_text()
    assert "stopbackward" not in cfg and "burn_in=100\n" in cfg


def test_a_slow_start_and_a_pause_leave_time_to_train(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time_limit, "perf_counter", lambda: now[0])
    limit = time_limit.TimeLimit()
    for done, now[0] in (5, 900), (10, 905), (15, 910), (20, 1015):
        last = limit.estimate_last_iteration(done, 9999, seconds_allowed=600)
    assert last == 20 + (900 + 300 - 1015 - 3 - 6)


def test_nothing_that_exists_is_replaced(photos, run):
    first = dusknet.train("photos", model="aligned.cfg", epochs=1, quiet=True)
    before = read_tree(first.parent)
    second = dusknet.train("photos", model="aligned.cfg", epochs=1, quiet=True)
    assert second == Path("runs/photos_2/model.safetensors")
    with pytest.raises(DusknetError, match="holds a finished model"):
        dusknet.train("photos", model="aligned.cfg", epochs=1, out=first.parent)
    assert read_tree(first.parent) == before
    Path("valid.txt").write_text("mine")
    assert "has a valid.txt that would be lost" in run(f"{TRAIN} -epochs 1 -out .").err


def test_a_run_started_inside_the_photos_is_written_beside_them(photos, run, monkeypatch):
    before = read_tree(photos)
    monkeypatch.chdir(photos)
    assert run("train . -model ../aligned.cfg -epochs 1").code == 0
    assert read_tree(photos) == before and Path("../runs/photos/model.safetensors").exists()


def test_minutes_fit_the_whole_schedule_even_if_the_machine_slows_down(photos, run, monkeypatch):
    now, rates, step = [0.0], [], Trainer.step

    def timed_step(trainer, *batch):
        now[0] += 0.5 if trainer.iteration < 20 else 1
        cost = step(trainer, *batch)
        rates.append(trainer.rate)
        return cost

    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr(time_limit, "perf_counter", lambda: now[0])
    assert run(f"{TRAIN} -minutes 1.5").code == 0
    assert 80 < now[0] <= 90
    assert rates[-1] == pytest.approx(1e-5) and rates[len(rates) // 2] > 0.005
    assert f"max_batches={len(rates)}\n" in read_model_file("runs/photos/model.safetensors").cfg


def test_fine_tuning_keeps_a_model_files_classes_and_settings(photos, run):
    Path("still.cfg").write_text(TINY_CFG.replace("rate=0.001", "rate=0\nbn_momentum=0"))
    old = dusknet.load("still.cfg", "net.weights", ["green", "red"], xnor_padding=-1)
    old.thresh, old.nms = 0.1, 0.3
    old.save("old.safetensors")
    result = run("train photos -model old.safetensors -epochs 1")
    assert "Carried over 2 of the 2 classes" in result.out
    new = dusknet.load("runs/photos/model.safetensors")
    assert (new.thresh, new.nms, new.engine.target.xnor_padding) == (0.1, 0.3, -1)
    before, after = ([(x.name, x.box) for x in m.detect("images/0.png", 0)] for m in (old, new))
    assert new.names == ["red", "green"] and sorted(after) == sorted(before)


def test_folders_of_classes_give_a_classifier(classifier_project, run, no_download):
    result = run("train classification -model nano -size 32 -epochs 3 -seed 1")
    assert result.code == 0 and re.search(r"Top-1 [\d.]+, top-5 1.000 on \d images", result.out)
    assert "Accuracy by class" in Path("runs/classification/report.html").read_text("utf-8")
    model = dusknet.load("runs/classification/model.safetensors")
    scores = [each.confidence for each in model.classify("classification/red/0.png")]
    assert model.names == ["blue", "green", "red"] and np.isclose(sum(scores), 1, atol=1e-2)
    predicted = run("predict runs/classification/model.safetensors classification/red/0.png")
    assert re.search(r"0.png: (blue|green|red) \d+%", predicted.out)


def test_two_processes_write_one_model(photos):
    with spawn(f"{TRAIN} -minutes 0.1 -nogpu -gpus 0,1") as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert out.count("Wrote") == out.count("Next:") == 1 and "AP50" in out
    assert [*Path("runs").iterdir()] == [Path("runs/photos")]
    assert "6 images, 6 objects" in Path("runs/photos/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 1, "minutes": 1}, "either epochs or minutes"),
        ({"epochs": 0}, "epochs must be above 0"),
        ({"size": 100}, "multiple of 32"),
        ({"model": "smal"}, "did you mean small"),
        ({"weights": "net.weights"}, "no `weights` without a cfg"),
        ({"cfg": "net.cfg", "epochs": 1}, "no `epochs` with a cfg"),
        ({"cfg": "old.safetensors"}, "pass it as `model=`"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(photos, arguments, message):
    with pytest.raises(DusknetError, match=message):
        dusknet.train("photos", **arguments)
    assert not Path("runs").exists()
