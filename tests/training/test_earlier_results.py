"""A run loses no earlier weights, and its best weights are the best on today's validation set."""

import io
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from support.projects import edit
from support.runs import before_steps, command, events, files_in

import dusknet
from dusknet.formats.weights import read_weights

TRAIN, RESUME = (f"{command('classifier', each)} -nogpu" for each in (False, True))
BEST = Path("backup/classifier_best.weights")


def top1(run, weights):
    lines = run(f"classifier valid c/c.data classifier.cfg {weights} -nogpu").out.splitlines()
    return float(re.search(r"top 1: ([\d.]+)", lines[-1])[1])


@pytest.mark.parametrize("start", ["", f"{BEST} -clear"])
def test_a_second_run_keeps_all_of_the_first_ones_weights(runs, run, start):
    edit(runs / "c/c.data", "train=", "saveweights=2\ntrain=")
    edit(runs / "classifier.cfg", "adam=1", "adam=1\nema_alpha=0.5")
    run(f"{TRAIN} -b 5")
    first = files_in("backup") | files_in("backup", "*.state")
    result = run(f"{TRAIN} {start} -b 4 -seed 2")
    assert "classifier_final.weights is from an earlier run" in result.err
    now = files_in("backup", "*")
    for name, contents in first.items():
        assert (
            now[name.replace("classifier", "classifier_stopped_5").replace("_last", "")] == contents
        )


def test_extending_a_run_keeps_its_final_weights(runs, run):
    run(f"{TRAIN} -b 3")
    final = Path("backup/classifier_final.weights").read_bytes()
    run(f"{RESUME} -b 5")
    kept = files_in("backup", "*stopped*")
    assert kept == {"classifier_stopped_3_final.weights": final}


def test_a_run_resumed_from_the_best_weights_has_to_beat_them(runs, run):
    run(f"{TRAIN} -b 200")
    best = BEST.read_bytes()
    Path("backup/classifier_last.state").unlink()
    edit(runs / "classifier.cfg", "0.002", "0\nmomentum=0")
    with pytest.MonkeyPatch.context() as patch:
        before_steps(patch, lambda trainer, _: trainer.net.layers[2].weight.data.zero_())
        assert run(RESUME.replace("_last", "_best") + " -b 201").code == 0
    assert top1(run, "backup/classifier_final.weights") < top1(run, BEST)
    assert BEST.read_bytes() == best


def test_an_earlier_run_that_is_resumed_gets_its_best_weights_back(runs, run):
    run(f"{TRAIN} -b 200")
    best = BEST.read_bytes()
    edit(runs / "classifier.cfg", "0.002", "0\nmomentum=0")
    run(f"{TRAIN} -b 1 -seed 2")
    other = BEST.read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        before_steps(patch, lambda trainer, _: trainer.net.layers[2].weight.data.zero_())
        assert run(RESUME.replace("_last", "_stopped_200") + " -b 201").code == 0
    assert BEST.read_bytes() == best and other in files_in("backup").values()


def test_a_read_only_checkpoint_is_copied_before_it_is_replaced(runs, run, monkeypatch):
    run(f"{TRAIN} -b 2")
    (last := Path("backup/classifier_last.weights")).chmod(0o444)
    before = last.read_bytes()
    # The superuser may write to any file.
    monkeypatch.setattr("os.access", lambda x, _: Path(x).exists() and Path(x).stat().st_mode & 128)
    assert run(f"{RESUME} -b 3").code == 0
    assert Path("backup/classifier_stopped_2.weights").read_bytes() == before != last.read_bytes()


def test_train_does_not_return_the_weights_of_another_run(runs):
    train = partial(dusknet.train, "c/c.data", "classifier.cfg", device="cpu")
    first = Path(shutil.copy(train(seed=1), "first.weights"))
    assert train(seed=2).read_bytes() != first.read_bytes()
    assert train(first).read_bytes() == first.read_bytes()


def test_the_best_score_is_that_of_the_new_validation_set(runs, run):
    run(f"{TRAIN} -b 200")
    old, old_score = BEST.read_bytes(), top1(run, BEST)
    shutil.copy("c/classification/blue/2.png", "c/classification/red/odd.png")
    Path("c/harder.txt").write_text("classification/red/odd.png\nclassification/red/0.png\n")
    edit(runs / "c/c.data", "valid=paths.txt", "valid=harder.txt")
    assert run(f"{RESUME} -b 201").code == 0
    latest = events("classifier", "score")[-1]
    assert latest["value"] < old_score and latest["best"]
    assert read_weights(BEST)[0].seen == 201 * 8 and old in files_in("backup").values()


def test_a_removed_backup_folder_is_made_again(runs, run, monkeypatch):
    def remove(trainer, _):
        if trainer.iteration == 110:
            while not Path("backup/classifier_last.state").exists():
                pass
            Path("backup").rename("moved")
            trainer.net.layers[2].weight.data.zero_()

    before_steps(monkeypatch, remove)
    assert run(f"{TRAIN} -b 111").code == 0
    assert read_weights("backup/classifier_final.weights")[0].seen == 111 * 8
    assert BEST.read_bytes() == Path("moved", BEST.name).read_bytes()


def test_the_weights_go_elsewhere_if_the_folder_is_lost_for_good(runs, run, monkeypatch):
    def block(trainer, _):
        if trainer.iteration == 2:
            Path("backup").rename("moved")
            Path("backup").touch()

    monkeypatch.setattr(tempfile, "tempdir", str(runs))
    before_steps(monkeypatch, block)
    result = run(f"{TRAIN} -b 3")
    rescued = re.search("the weights are saved as (.*)", result.err)[1]
    assert result.code == 1 and read_weights(rescued)[0].seen == 3 * 8


def test_a_score_of_zero_is_no_new_best(runs, run):
    result = run("detector train obj.data detector.cfg -map -iou_thresh 1 -b 2")
    assert result.map == 0 and "New best" not in result.out


def test_a_classifiers_best_goes_by_top_1(runs, run):
    edit(runs / "c/c.data", "train=", "top=3\ntrain=")
    result = run(f"{TRAIN} -b 1")
    assert " accuracy top3 = 1.000000 " in result.out
    assert events("classifier", "score")[-1]["value"] == pytest.approx(top1(run, BEST), abs=1e-6)
    assert top1(run, BEST) < 1


def test_top_1_is_printed_once(runs, run):
    assert run("classifier valid c/c.data classifier.cfg").out.count("top 1") == 12


@pytest.mark.parametrize("absent", [True, False])
def test_a_program_without_standard_output_can_train(runs, monkeypatch, absent):
    (closed := io.StringIO()).close()
    monkeypatch.setattr("sys.stdout", None if absent else closed)
    assert dusknet.train("c/c.data", "classifier.cfg", device="cpu").exists()
