"""What a run does when something goes wrong in the middle of it."""

import errno
import gc
import os
import re
import shutil
from itertools import count
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch
from support.projects import TINY_CFG, cfg_text, edit, network_from
from support.runs import before_steps, command, distance, events, files_in, values

from dusknet import DusknetError
from dusknet.data import cache
from dusknet.data.uploader import Uploader
from dusknet.formats.weights import read_weights
from dusknet.inference.classifier import Classifier
from dusknet.model.layers.convolutional import Convolutional
from dusknet.training.checkpoint import writer
from dusknet.training.trainer import Trainer

TRAIN, RESUMED = (command("classifier", each).replace("-topk", "") for each in (False, True))
LAST, FINAL = "backup/classifier_last.weights", "backup/classifier_final.weights"


def test_a_nan_step_is_skipped_and_not_saved(runs, run, monkeypatch, device):
    edit(runs / "c/c.data", "train=", "saveweights=5\ntrain=")
    before_steps(monkeypatch, lambda t, images: t.iteration == 9 and images.fill_(torch.nan))
    result = run(f"{TRAIN} -device {device} -precision fp32")
    assert (result.code, result.err) == (0, "") and np.isfinite(values(FINAL)).all()
    skipped = [each for each in events("classifier", "iteration") if each["skipped"]]
    assert [(each["iteration"], each["loss"]) for each in skipped] == [(10, None)]
    assert sorted(re.findall(r"_(\d+)\.", str([*files_in("backup")])), key=int) == ["5", "15", "20"]


@pytest.mark.parametrize(
    ("factor", "symptom"), [(torch.nan, "risen to nan"), (300, r"risen to \d")]
)
def test_a_lasting_divergence_rolls_back_at_a_lower_rate(
    runs, run, monkeypatch, device, factor, symptom
):
    def spoil(trainer, _):
        if trainer.iteration == 205 and trainer.rate == 0.002:
            trainer.net.layers[-2].weight.data.mul_(factor)

    sections = "[convolutional] filters=3 activation=linear", "[avgpool]", "[connected] output=3"
    net = "[net] width=4 height=4 channels=3 batch=4 max_batches=250 learning_rate=0.002"
    Path("classifier.cfg").write_text(
        cfg_text(net, *sections[:2], f"{sections[2]} activation=linear", "[cost]")
    )
    before_steps(monkeypatch, spoil)
    result = run(f"{TRAIN} -device {device} -precision fp32")
    assert result.code == 0
    assert re.fullmatch(f".*{symptom}.*back to iteration 100, at 1/2 of the rate\n", result.err)
    log = events("classifier", "iteration")
    assert [each["iteration"] for each in log] == [*range(1, 236), *range(101, 251)]
    assert log[235]["rate"] == 0.001 and log[235]["loss"] < 2 * log[99]["average_loss"]
    assert [each["iteration"] for each in events("classifier", "setback")] == [100]

    run(f"{RESUMED} -b 251")
    edit(runs / "classifier.cfg", "0.002", "0.003")
    run(f"{RESUMED} -b 252")
    assert [each["rate"] for each in events("classifier", "iteration")[-2:]] == [0.001, 0.003]


def test_gradients_that_stay_infinite_end_the_run(runs, run, monkeypatch):
    before_steps(monkeypatch, lambda trainer, _: trainer._optimizer.gradients.fill_(torch.inf))
    result = run(f"{TRAIN} -b 99")
    assert result.code == 1 and result.err.count("30 gradients in a row were not finite") == 5
    assert "Lower learning_rate=0.002" in result.err and not files_in("backup")


def test_weights_that_overflow_are_never_written(runs, run, monkeypatch, device):
    """The loss stays finite here, because training does not read the running statistics."""
    edit(runs / "c/c.data", "train=", "savelast=2\ntrain=")
    before_steps(
        monkeypatch, lambda t, _: t.iteration == 4 and t.net.layers[1].norm.mean.fill_(torch.inf)
    )
    result = run(f"{TRAIN} -device {device}")
    assert result.code == 1 and "no longer finite" in result.err
    assert read_weights(LAST)[0].seen == 4 * 8 and np.isfinite(values(LAST)).all()


def test_a_full_disk_leaves_the_last_checkpoint_whole(runs, run, monkeypatch):
    run(f"{TRAIN} -b 2")
    before, fsync = files_in("backup", "*_last.*"), os.fsync

    def space_for_one_file(descriptor):
        if len(list(Path("backup").glob(".*.part"))) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    edit(runs / "c/c.data", "train=", "savelast=15\ntrain=")
    monkeypatch.setattr(os, "fsync", space_for_one_file)
    result = run(RESUMED)
    _, warning, _, error = result.err.splitlines()
    assert "no space left on device; the previous checkpoint is whole, and training" in warning
    assert result.code == 1 and error.endswith("cannot be written: no space left on device")
    assert files_in("backup", "*_last.*") == before and not files_in("backup", ".*.part")
    assert read_weights(FINAL)[0].seen == 24 * 8


def test_a_full_disk_is_refused_before_the_first_step(runs, run, monkeypatch):
    usage = shutil.disk_usage(runs)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = run(TRAIN)
    assert (result.code, result.out) == (1, "") and "backup: has 100 bytes free" in result.err


def test_a_slow_disk_holds_up_no_step(runs, run, monkeypatch, device):
    """Writes block until the last step begins. Most of the 30 checkpoints are then skipped."""
    edit(runs / "c/c.data", "train=", "savelast=2\ntrain=")
    write, unblocked, writes = writer.write_together, Event(), []

    def slowly(files):
        assert unblocked.wait(60)
        writes.append(files)
        write(files)

    monkeypatch.setattr(writer, "write_together", slowly)
    before_steps(monkeypatch, lambda trainer, _: trainer.iteration == 59 and unblocked.set())
    assert run(f"{TRAIN} -b 60 -device {device}").code == 0 and len(writes) < 15
    assert Path(LAST).read_bytes() == Path(FINAL).read_bytes()


def test_a_decoder_that_dies_costs_one_image(runs, run, monkeypatch):
    read = cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda p: 1 / 0 if p.stem == "3" else read(p))
    result = run(TRAIN)
    assert result.code == 0 and result.err.count("3.png: cannot be decoded: ZeroDivision") == 1


def test_an_image_that_the_disk_withholds_once_is_read_again(runs, run, monkeypatch):
    read, tries = cache.read_image, count()

    def failing_once(path):
        return read(path.with_stem("absent") if path.stem == "3" and not next(tries) else path)

    monkeypatch.setattr(cache, "read_image", failing_once)
    assert run(TRAIN).code == 0 and next(tries) > 1


def test_a_decoder_that_hangs_ends_the_run_with_a_checkpoint(runs, run, monkeypatch):
    read, hangs, released = cache.read_image, Event(), Event()

    def hanging(path):
        if hangs.is_set() and path.stem == "3":
            released.wait()
        return read(path)

    monkeypatch.setattr(cache, "read_image", hanging)
    monkeypatch.setattr(cache, "_TIMEOUT_SECONDS", 1)
    before_steps(monkeypatch, lambda trainer, _: trainer.iteration == 2 and hangs.set())
    result = run(f"{TRAIN} -cache_mb 0")
    released.set()
    assert result.code == 1 and "3.png: is still not decoded after 1 s" in result.err
    assert read_weights(LAST)[0].seen == 8 * len(events("classifier", "iteration")) > 0


def limit_memory_to(monkeypatch, images):
    forward = Convolutional.forward

    def within_memory(layer, x, **options):
        if len(x) > images and layer.training:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(layer, x, **options)

    monkeypatch.setattr(Convolutional, "forward", within_memory)


@pytest.mark.parametrize("task", ["classifier", "colours"])
def test_out_of_memory_gives_the_run_with_more_subdivisions(runs, run, monkeypatch, task):
    with monkeypatch.context() as patch:
        limit_memory_to(patch, 2)
        result = run(f"{command(task)} -nogpu")
    assert f"{task}.cfg: the GPU is out of memory, so subdivisions=2 is raised to 4" in result.err
    recovered = Path("backup").rename("recovered")
    for cfg in runs.glob("*.cfg"):
        cfg.write_text(cfg.read_text().replace("subdivisions=2", "subdivisions=4"))
    assert run(f"{command(task)} -nogpu").err == "" and files_in("backup") == files_in(recovered)


@pytest.mark.parametrize(
    ("owner", "method", "spared", "warnings"),
    [(Uploader, "upload", 5, 1), (Classifier, "predict", 0, 0)],
)
def test_out_of_memory_outside_the_step(runs, run, monkeypatch, owner, method, spared, warnings):
    calls, work = count(), getattr(owner, method)

    def failing_once(*arguments):
        if next(calls) == spared:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return work(*arguments)

    monkeypatch.setattr(owner, method, failing_once)
    result = run(f"{TRAIN} -topk")
    assert result.code == 0 and result.err.count("is raised to 4") == warnings
    assert [each["iteration"] for each in events("classifier", "iteration")] == [*range(1, 25)]
    assert len(events("classifier", "score")) == 1


def test_out_of_memory_for_one_image_is_an_error(tmp_path, monkeypatch):
    trainer = Trainer(network_from(tmp_path, TINY_CFG))
    limit_memory_to(monkeypatch, 0)
    with pytest.raises(DusknetError, match=r"made\.cfg:4: .* even for one image"):
        trainer.step(torch.rand(4, 3, 32, 64), torch.zeros(4, 1, 5))


@pytest.fixture
def memory_cap():
    def cap(more_mib):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (more_mib << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


LARGE_CFG = (
    "[net] width=256 height=256 channels=3 batch=32 max_batches=12 learning_rate=0.01",
    *["[convolutional] filters=64 size=3 pad=1 activation=leaky"] * 3,
    *("[avgpool]", "[connected] output=3 activation=linear", "[softmax]"),
)


@pytest.mark.gpu
def test_a_run_goes_on_under_a_memory_cap(runs, run, memory_cap):
    """Each layer's output for the whole batch takes 256 MiB."""
    Path("classifier.cfg").write_text(cfg_text(*LARGE_CFG))
    assert run(f"{TRAIN} -topk").err == ""
    uncapped = Path("backup").rename("uncapped")
    memory_cap(700)
    result = run(TRAIN)
    print(result.err)
    assert result.code == 0 and "out of memory, so subdivisions=1 is raised to 2" in result.err
    assert distance(values(FINAL), values(uncapped / "classifier_final.weights")) < 1e-3


@pytest.mark.gpu
def test_out_of_memory_while_a_graph_is_captured(tmp_path, memory_cap, caplog):
    trainers = []
    for _ in range(2):
        torch.manual_seed(0)
        trainers.append(Trainer(network_from(tmp_path, cfg_text(*LARGE_CFG)).cuda()))
    truth = torch.eye(3)[torch.arange(32) % 3].cuda()
    batches = [torch.rand(32, 3, side, side, device="cuda") for side in (32, 32, 256, 32, 256, 256)]
    uncapped = [float(trainers[0].step(images, truth)) for images in batches]
    memory_cap(700)
    capped = [float(trainers[1].step(images, truth)) for images in batches]
    assert "is raised to 2" in caplog.text and capped == pytest.approx(uncapped, rel=5e-3)
    assert len(trainers[1]._accumulate.graphs) == 2
