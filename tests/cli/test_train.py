import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console
from support.projects import edit

from dusknet.formats.weights import read_weights
from dusknet.tasks.detector import DetectorTrainOptions, train_detector
from dusknet.training.callbacks.base import Callback
from dusknet.training.callbacks.progress import ProgressBar

TRAIN = "detector train obj.data net.cfg"
HALVINGS = ["1/2", "1/4", "1/8", "1/16"]
LOG_LINE = (
    r"(?m)^ (\d+): [\d.]+, [\d.]+ avg loss, 0.001000 rate, [\d.]+ seconds, (\d+) images, "
    r"[\d.]+ hours left$"
)


def saved():
    return {path.stem: read_weights(path)[0].seen for path in Path("backup").glob("*.weights")}


def test_log_checkpoints_and_chart(project, run, device):
    edit(project / "obj.data", "classes=2", "saveweights=4\nsavelast=3")
    result = run(f"{TRAIN} -map -dont_show -device {device}")
    assert (result.code, result.err) == (0, "")
    assert re.findall(LOG_LINE, result.out) == [(str(i), str(4 * i)) for i in range(1, 7)]
    assert saved() == {"net_4": 16, "net_last": 24, "net_best": 24, "net_final": 24}
    assert (
        result.map
        == run(f"detector map obj.data net.cfg backup/net_best.weights -device {device}").map
    )
    assert Image.open("chart.png").size == Image.open("chart_net.png").size


def test_map_waits_for_burn_in_then_comes_every_hundred(project, run):
    edit(project / "net.cfg", "max_batches=6", "max_batches=225\nburn_in=110")
    validated = re.findall(
        r"(?m)^ (\d+): .*\n(?:Saving.*\n)* detections_count", run(f"{TRAIN} -map").out
    )
    assert validated == ["110", "210", "225"]


def test_resumes_from_the_weights_iteration_unless_cleared(project, run):
    run(TRAIN)
    edit(project / "net.cfg", "max_batches=6", "max_batches=8")
    for flags, first in ("", "7"), ("-clear", "1"):
        assert re.search(LOG_LINE, run(f"{TRAIN} backup/net_final.weights {flags}").out)[1] == first
    finished = run(f"{TRAIN} backup/net_final.weights")
    assert finished.code == 0 and "-clear" in finished.err and not re.search(LOG_LINE, finished.out)


def test_a_seed_repeats_a_run(project, run):
    def weights(seed):
        run(f"{TRAIN} -nogpu -seed {seed}")
        return Path("backup/net_final.weights").read_bytes()

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    ("net", "head"),
    [
        ("mosaic=1\nblur=1\ngaussian_noise=9\nhue=.1\nresize_step=8", "random=1"),
        ("adam=1\nmixup=1\nletter_box=1", "iou_loss=ciou\ntruth_thresh=0.5"),
    ],
)
def test_other_recipes_train(project, run, device, net, head):
    edit(project / "net.cfg", "max_batches=6", f"max_batches=130\n{net}")
    edit(project / "net.cfg", "classes=2", f"classes=2\n{head}")
    losses = re.findall(r"([\d.]+) avg loss", run(f"{TRAIN} -seed 0 -device {device}").out)
    assert len(losses) == 130 and float(losses[-1]) < 0.8 * float(losses[0])


def test_zoom_trains_and_warns_that_it_replaces_jitter(project, run, device):
    edit(project / "net.cfg", "[net]", "[net]\nzoom=0.5\nmosaic=1\nclose_mosaic=0.5")
    edit(project / "net.cfg", "classes=2", "classes=2\njitter=0.3")
    result = run(f"{TRAIN} -device {device}")
    assert result.out.count("avg loss") == 6 and "jitter has no effect" in result.err


def test_divergence_stops_the_run_and_spares_the_checkpoints(project, run, device):
    run(TRAIN)
    good = Path("backup/net_final.weights").read_bytes()
    edit(project / "net.cfg", "0.001\nmax_batches=6", "1e9\nmax_batches=500")
    result = run(f"{TRAIN} -device {device}")
    *tries, error = result.err.splitlines()
    assert [re.search("back to iteration 0, at (.*) of", each)[1] for each in tries] == HALVINGS
    assert result.code == 1 and re.search("net.cfg:7: training diverged.*learning_rate=1e", error)
    assert Path("backup/net_final.weights").read_bytes() == good
    assert saved() == {"net_last": 24, "net_final": 24}


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("net.cfg", "batch=4\nsubdivisions=2", "batch=1", "net.cfg:2: batch=1"),
        ("net.cfg", "max_batches=6", "", "needs max_batches"),
        ("net.cfg", "[net]", "[net]\nstretch=0.2", "net.cfg:2: stretch needs zoom"),
        ("net.cfg", "[net]", "[net]\nzoom=1", "net.cfg:2: zoom must be below 1"),
        ("net.cfg", "[net]", "[net]\nmixup=1\nzoom=0", "net.cfg:2: mixup is not supported"),
        ("obj.data", "train=list.txt", "train=gone.txt", "obj.data:2: train = gone.txt"),
        ("obj.data", "classes=2", "backup=obj.names", "obj.names: cannot be used as a folder"),
        ("obj.names", "green", "", "has 1 names"),
    ],
)
def test_inputs_are_checked_before_the_first_step(project, run, file, old, new, cause):
    edit(project / file, old, new)
    result = run(f"{TRAIN} -map")
    assert (result.code, result.out) == (1, "") and cause in result.err


def test_the_bar_shows_loss_rate_pace_and_time_left(project):
    screen = io.StringIO()
    callback = ProgressBar(Console(file=screen, force_terminal=True, width=100, color_system=None))
    train_detector("obj.data", "net.cfg", None, DetectorTrainOptions(map=True), callback)
    assert re.search(
        r"6/6 loss [\d.]+  rate 0.001  [\d,]+ images/s  0:00:00 left", screen.getvalue()
    )
    assert "6: mAP@0.50 = " in screen.getvalue()


def test_quickstart(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    assert run("quickstart").map >= 0.8
    assert "not empty" in run("quickstart dusknet-quickstart").err
    monkeypatch.chdir("dusknet-quickstart")
    drawn, original = (
        np.asarray(Image.open(n), int) for n in ("predictions.jpg", "images/valid_000.jpg")
    )
    assert abs(drawn - original).max() > 100 and Path("chart.png").exists()
    assert run("detector map shapes.data shapes.cfg backup/shapes_best.weights").map >= 0.8


def test_a_failure_in_validation_loses_no_weights(project, run):
    Path("valid.txt").write_text("broken.png\n")
    Path("broken.png").write_text("no picture")
    Path("broken.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    edit(project / "obj.data", "valid=list.txt", "valid=valid.txt")
    assert run(f"{TRAIN} -map").code == 1 and saved() == {"net_last": 24, "net_final": 24}


def test_the_chart_goes_to_the_folder_that_is_given(project):
    options = DetectorTrainOptions(chart_folder=Path("images"))
    train_detector("obj.data", "net.cfg", None, options, Callback())
    assert Path("images/chart.png").exists() and not Path("chart.png").exists()
