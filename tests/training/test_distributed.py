"""Distributed training with real processes on one machine."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.projects import edit
from support.runs import TASKS, command, distance, events, files_in, spawn, values, wait_for

from dusknet import Network
from dusknet.cli.parsing import parse

TORCHRUN = "-m", "torch.distributed.run", "--standalone"
TWO = *TORCHRUN, "--nproc-per-node=2"
TRAIN, RESUMED = (command("classifier", each).replace("-topk", "-nogpu") for each in (False, True))
LAST = "backup/classifier_last.weights"
# All tasks run in one launch, because starting the processes takes longer than training.
EACH_IN_TURN = """
import os, sys
from dusknet.cli.main import main
for task, line in zip(sys.argv[1::2], sys.argv[2::2]):
    assert main(line.split()) == 0
    if os.environ["RANK"] == "0":
        os.rename("backup", f"{task}-distributed")
"""


def parameters(name, folder):
    net = Network.from_cfg(f"{name}.cfg")
    net.load_weights(Path(folder, f"{name}_final.weights"))
    return torch.cat([each.detach().flatten() for each in net.parameters()]).numpy()


def compare_with_one_process(run, launcher, flags, tolerance, prelude=""):
    Path("each.py").write_text(prelude + EACH_IN_TURN)
    lines = [word for task in TASKS for word in (task, f"{command(task)} {flags}")]
    result = subprocess.run(
        [sys.executable, *launcher, "each.py", *lines], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert not re.search("dusknet: (warning|error)", result.stderr), result.stderr
    assert result.stdout.count("Training ") == len(TASKS)
    distances = {}
    for task, (_, names, _) in TASKS.items():
        assert run(f"{command(task)} {flags}").code == 0
        alone, together = Path("backup").rename(f"{task}-alone"), f"{task}-distributed"
        for name in names:
            distances[task, name] = distance(parameters(name, together), parameters(name, alone))
        got, want = ([i["loss"] for i in events(task, "iteration", f)] for f in (together, alone))
        assert got == pytest.approx(want, rel=100 * tolerance)
    assert max(distances.values()) < tolerance, distances
    return result.stdout, distances


def test_two_processes_train_as_one(runs, run):
    printed, distances = compare_with_one_process(run, TWO, "-nogpu", 1e-6)
    best = "detector-distributed/detector_best.weights"
    whole = run(f"detector map obj.data detector.cfg {best} -nogpu -iou_thresh 0.05")
    assert whole.out in printed and whole.map > 0
    whole = run(
        "classifier valid c/c.data classifier.cfg classifier-distributed/classifier_best.weights"
    )
    assert f"accuracy top1 = {re.findall(r'top 1: ([0-9.]+)', whole.out)[-1]}" in printed
    print(distances)


def test_two_processes_average_their_statistics(runs, run):
    """With a negligible decay, the moving average equals the weights only if both are synced."""
    edit(runs / "classifier.cfg", "adam=1", "adamw=1\nclip_norm=0.1\nema_decay=1e-9")
    with spawn(f"{TRAIN} -gpus 0,1 -b 6") as rank_zero:
        assert rank_zero.communicate(timeout=60)[1] == ""
    assert distance(values("backup/classifier_final.weights"), values(LAST)) < 1e-7
    together = Path("backup").rename("together")
    assert run(f"{TRAIN} -b 6").code == 0
    assert distance(parameters("classifier", together), parameters("classifier", "backup")) < 1e-6


# Unlike NCCL, gloo lets two processes share one GPU.
WITHOUT_NCCL = """
import os, torch.distributed
torch.distributed.is_nccl_available = lambda: False
os.environ["LOCAL_RANK"] = "0"
"""


@pytest.mark.gpu
def test_gloo_with_cuda_graphs(runs, run):
    compare_with_one_process(run, TWO, "-precision fp32", 1e-3, WITHOUT_NCCL)


@pytest.mark.gpu
def test_nccl_with_cuda_graphs(runs, run, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_SUBSYS", "COLL")
    monkeypatch.setenv("NCCL_DEBUG_FILE", "nccl.%p.log")
    launcher = *TORCHRUN, f"--nproc-per-node={min(2, torch.cuda.device_count())}"
    _, distances = compare_with_one_process(run, launcher, "-precision fp32", 1e-3)
    sums = sum(log.count(b"AllReduce") for log in files_in(".", "nccl.*.log").values())
    print(f"NCCL logged {sums} all-reduces; {distances}")
    assert sums > 2 * 24 * len(TASKS)


def test_a_dead_process_stops_the_other(runs, run):
    with spawn(f"{TRAIN} -gpus 0,1 -b 100000") as rank_zero:
        wait_for(LAST, rank_zero)
        psutil.Process(rank_zero.pid).children()[0].kill()
        _, printed = rank_zero.communicate(timeout=40)
    assert rank_zero.returncode == 1
    assert re.fullmatch("dusknet: error: .* another process of this run has died.*\n", printed)
    assert "going on after iteration" in run(f"{RESUMED} -b 1").err


def test_a_signal_to_one_process_saves_and_stops_all(runs, run):
    edit(runs / "classifier.cfg", "subdivisions=2", "subdivisions=1")
    with spawn(f"{TRAIN} -gpus 0,1 -b 100000") as rank_zero:
        wait_for(LAST, rank_zero)
        (rank_one,) = psutil.Process(rank_zero.pid).children()
        rank_one.send_signal(signal.SIGTERM)
        _, printed = rank_zero.communicate(timeout=40)
    assert printed == "dusknet: subdivisions=1 is raised to 2, to divide evenly among 2 processes\n"
    assert rank_zero.returncode == 143 and not rank_one.is_running()
    done = events("classifier", "iteration")[-1]["iteration"]
    assert f"going on after iteration {done}," in run(f"{RESUMED} -b {done + 1}").err


def test_torchrun_restarts_from_the_last_checkpoint(runs):
    with spawn(f"{TRAIN} -b 160", *TWO, "--max-restarts=1") as agent:
        wait_for(LAST, agent)
        psutil.Process(agent.pid).children()[-1].kill()
        _, printed = agent.communicate(timeout=120)
    assert agent.returncode == 0, printed
    assert [each["iteration"] for each in events("classifier", "start")] == [0, 100]


def test_gpus_names_a_process_for_each():
    assert parse("detector train a b -gpus 2,3".split()).flags == {"gpus": (2, 3)}
    assert parse("detector train a b -gpus 2".split()).flags == {"device": "cuda:2"}
