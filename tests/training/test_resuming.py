import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support.projects import edit
from support.runs import (
    TASKS,
    before_steps,
    command,
    distance,
    events,
    files_in,
    spawn,
    values,
    wait_for,
)

from dusknet import DusknetError
from dusknet.formats.state import read_state
from dusknet.formats.weights import read_weights
from dusknet.formats.writing import get_draft_path

SAMPLES = Path(__file__).parents[1] / "formats/samples"
STATE, LAST = Path("backup/classifier_last.state"), Path("backup/classifier_last.weights")
FRESH, RESUMED = (command("classifier", each).replace("-topk", "-nogpu") for each in (False, True))


def interrupted(run, monkeypatch, line, number=signal.SIGINT, at=7):
    with monkeypatch.context() as patch:
        before_steps(patch, lambda t, _: t.iteration == at - 1 and signal.raise_signal(number))
        return run(line)


def set_aside(name):
    return Path("backup").rename(name)


@pytest.mark.parametrize("task", TASKS)
def test_an_interrupted_run_goes_on_exactly(runs, run, monkeypatch, task, device):
    """The detector's run is long enough for its input size to change."""
    flags = f" -device {device} -precision fp32" + " -b 125" * (task == "detector")
    assert run(command(task) + flags).code == 0
    unbroken = set_aside("unbroken")
    assert interrupted(run, monkeypatch, command(task) + flags).code == 130
    result = run(command(task, resumed=True) + flags)
    assert result.code == 0 and re.fullmatch("dusknet: going on after iteration .*\n", result.err)
    if device.type == "cuda":  # A GPU sums in no fixed order, so the weights may differ.
        got, want = (events(task, "iteration", each)[:20] for each in ("backup", unbroken))
        assert [i["loss"] for i in got] == pytest.approx([i["loss"] for i in want], rel=2e-3)
        return
    assert files_in("backup") == files_in(unbroken)
    got, want = (read_state(Path(each, f"{task}_last.state")) for each in ("backup", unbroken))
    assert got.run_state == want.run_state and len(got.run_state.losses) >= 24


def test_a_killed_run_goes_on_exactly(runs, run):
    edit(runs / "c/c.data", "train=", "savelast=1\ntrain=")
    run(f"{FRESH} -b 150")
    unbroken = set_aside("unbroken")
    with spawn(f"{FRESH} -b 150") as process:
        wait_for(LAST, process)
        assert "another run is writing classifier's checkpoints" in run(FRESH).err
        process.kill()
    assert 0 < read_weights(LAST)[0].seen < 8 * 150
    assert run(f"{RESUMED} -b 150").code == 0 and files_in("backup") == files_in(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_first(runs, run, monkeypatch, number):
    assert interrupted(run, monkeypatch, FRESH, number).code == 128 + number
    assert read_weights(LAST)[0].seen == 7 * 8
    assert signal.getsignal(number) == signal.SIG_DFL


def test_resuming_finishes_the_renames_of_a_killed_run(runs, run, monkeypatch):
    interrupted(run, monkeypatch, FRESH, at=3)
    earlier = LAST.read_bytes()
    interrupted(run, monkeypatch, RESUMED, at=5)
    LAST.rename(get_draft_path(LAST))
    LAST.write_bytes(earlier)
    assert "going on after iteration 5" in run(RESUMED).err


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (STATE.unlink, "has no classifier_last.state beside it"),
        (lambda: STATE.write_bytes(STATE.read_bytes()[:-99]), "is damaged"),
        (lambda: LAST.write_bytes(LAST.read_bytes()[:-4] + bytes(4)), "with other weights"),
    ],
)
def test_without_its_state_a_run_goes_on_as_in_darknet(runs, run, harm, cause):
    run(f"{FRESH} -b 3")
    harm()
    result = run(f"{RESUMED} -b 5")
    assert result.code == 0 and cause in result.err and "as in Darknet" in result.err
    assert [each["iteration"] for each in events("classifier", "iteration")] == [1, 2, 3, 4, 5]


def test_a_changed_cfg_keeps_the_compatible_state(runs, run):
    run(f"{FRESH} -b 3")
    edit(runs / "classifier.cfg", "adam=1", "ema_alpha=0.5")
    result = run(RESUMED.replace("_last", "_final"))
    assert result.code == 0 and "these start afresh: average, moments\n" in result.err


def test_the_best_score_outlives_a_stop(runs, run, monkeypatch):
    run(f"{FRESH} -topk -b 200")
    best = Path("backup/classifier_best.weights").read_bytes()
    before_steps(monkeypatch, lambda trainer, _: trainer.net.layers[2].weight.data.zero_())
    run(f"{RESUMED} -topk -b 201")
    assert Path("backup/classifier_best.weights").read_bytes() == best
    assert [each["best"] for each in events("classifier", "score")][-2:] == [True, False]


def test_starting_afresh_by_mistake_costs_no_unfinished_run(runs, run, monkeypatch):
    interrupted(run, monkeypatch, FRESH)
    assert "is kept as backup/classifier_stopped_7.weights" in run(f"{FRESH} -b 1").err
    assert "going on after iteration 7" in run(RESUMED.replace("_last", "_stopped_7")).err


def test_no_run_that_is_put_aside_replaces_another(runs, run, monkeypatch):
    interrupted(run, monkeypatch, FRESH)
    first = LAST.read_bytes()
    Path("backup/classifier_best.weights").write_bytes(first)
    interrupted(run, monkeypatch, f"{FRESH} -seed 2")
    second = LAST.read_bytes()
    assert run(RESUMED.replace("_last", "_stopped_7")).code == 0
    kept = files_in("backup")
    names = "7", "7_best", "7_2"
    assert [kept[f"classifier_stopped_{name}.weights"] for name in names] == [first, first, second]


def test_weights_with_no_iteration_left_replace_nothing(runs, run):
    run(f"{FRESH} -b 3")
    other = set_aside("other")
    run(f"{FRESH} -b 2")
    before = files_in("backup")
    result = run(RESUMED.replace("backup/", f"{other}/") + " -b 2")
    assert "add -clear" in result.err and files_in("backup") == before


def test_a_loss_that_is_higher_from_the_start_is_no_divergence(runs, run):
    train = "detector train obj.data detector.cfg -nogpu"
    run(f"{train} -b 5")
    edit(runs / "detector.cfg", "random=1", "obj_normalizer=30")
    result = run(f"{train} backup/detector_last.weights -b 8")
    losses = [each["loss"] for each in events("detector", "iteration")]
    assert result.code == 0 and "diverged" not in result.err and losses[5] > 20 * losses[4]


def test_ctrl_c_saves_though_it_ends_the_logs_reader(runs):
    with spawn(f"{FRESH} -b 99999") as process:
        next(line for line in process.stdout if "avg" in line)
        process.stdout.close()
        assert "the log cannot be written" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        process.wait()
    assert read_weights(LAST)[0].seen == 8 * len(events("classifier", "iteration"))


def test_the_moving_average_begins_halfway(runs, run, device):
    edit(runs / "obj.data", "classes=2", "saveweights=1")
    assert run(f"detector train obj.data detector.cfg -device {device}").code == 0
    average = 0
    for count, iteration in enumerate(range(13, 25), 1):
        latest = values(f"backup/detector_{iteration}.weights")
        average += (latest - average) * max(0.2, 1 / count)
    assert (
        distance(values("backup/detector_ema.weights"), average) < 1e-6 < distance(latest, average)
    )


def test_version_1_of_the_state_still_resumes(runs, run):
    Path("backup").mkdir()
    for sample in SAMPLES.glob("classifier_last.v1.*"):
        shutil.copy(sample, f"backup/classifier_last{sample.suffix}")
    assert run(RESUMED).err == f"dusknet: going on after iteration 3, with the state of {LAST}\n"
    assert events("classifier", "iteration")[0]["average_loss"] == pytest.approx(
        read_state(SAMPLES / "classifier_last.v1.state").run_state.average_loss, rel=0.1
    )


@pytest.mark.parametrize(
    ("header", "cause"),
    [(np.frombuffer(b'{"version": 2}', np.uint8), "of version 2"), (np.array([print]), "pickle")],
)
def test_a_state_that_is_newer_or_pickled_is_refused(tmp_path, header, cause):
    np.savez(tmp_path / "a.npz", header=header)
    with pytest.raises(DusknetError, match=cause):
        read_state(tmp_path / "a.npz")
