"""Small runs of every task, with every option switched on that is random or keeps a state."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from support.projects import cfg_text, write_classifier_project, write_tiny_project

from dusknet.formats.weights import read_weights
from dusknet.training.trainer import Trainer

_CONV = "[convolutional] size=3 pad=1 activation=leaky batch_normalize=1 filters={}".format
_LINEAR = "[convolutional] activation=linear filters={}".format
_NET = "[net] channels=3 batch=8 subdivisions=2 max_batches=24 learning_rate=0.002"
_DROPOUT = "[dropout] probability=0.1"
_CRITIC = f"{_NET} width=8 height=8", _CONV(4), _DROPOUT, _LINEAR(1), "[logistic]"
_CFGS = {
    "detector": (
        f"{_NET} width=32 height=32 resize_step=8 mosaic=1 gaussian_noise=9 ema_alpha=0.8",
        *(_CONV(8) + " stride=2", _CONV(8), _CONV(8) + " share_index=-1", _DROPOUT, _LINEAR(14)),
        "[yolo] anchors=10,10,24,16 num=2 classes=2 random=1",
    ),
    "classifier": (
        f"{_NET} width=14 height=14 adam=1 cutmix=1",
        *("[crop] crop_width=12 crop_height=12 flip=1", _CONV(8), _LINEAR(3)),
        *("[avgpool]", "[softmax]"),
    ),
    "colours": (f"{_NET} width=8 height=8", _CONV(5), _DROPOUT, _LINEAR(3), "[cost]"),
    "noise": (f"{_NET} width=1 height=1 channels=6", "[upsample] stride=8", _CONV(5), _LINEAR(3)),
    "critic": _CRITIC,
    "text": (
        "[net] inputs=128 batch=8 subdivisions=2 time_steps=3 max_batches=24 learning_rate=0.1",
        *("[lstm] output=8", "[connected] output=128 activation=linear", "[softmax]"),
    ),
}
# Each task has the start of its command, the names of its networks, and its flags.
TASKS = {
    "detector": ("detector train obj.data", ["detector"], "-map -iou_thresh 0.05 -seed 1"),
    "classifier": ("classifier train c/c.data", ["classifier"], "-topk -seed 1"),
    "colours": ("lsd train2", ["colours", "critic"], "-file images -seed 1"),
    "noise": ("lsd traingan", ["noise", "critic"], "-file images -seed 1"),
    "text": ("rnn train", ["text"], "-file list.txt -srand 1"),
}


def write_runs(folder):
    write_tiny_project(folder)
    (folder / "c").mkdir()
    write_classifier_project(folder / "c")
    (folder / "c/list.txt").rename(folder / "c/paths.txt")
    (folder / "c/c.data").write_text("train=paths.txt\nvalid=paths.txt\nlabels=labels.txt")
    for name, sections in _CFGS.items():
        (folder / f"{name}.cfg").write_text(cfg_text(*sections))


def command(task, resumed=False):
    """Return a task's command line. A resumed run gets the last weights, and no seed."""
    start, names, flags = TASKS[task]
    files = (f"{name}.cfg" + f" backup/{name}_last.weights" * resumed for name in names)
    return " ".join([start, *files, flags.rsplit(" ", 2)[0] if resumed else flags])


def files_in(folder, pattern="*.weights"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def values(path):
    return read_weights(path)[0].values


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def events(name, event, folder="backup"):
    lines = Path(folder, f"{name}_metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["event"] == event]


def before_steps(monkeypatch, hook):
    """Call `hook(trainer, images)` before each step of a run's first network."""
    step = Trainer.step

    def hooked(trainer, images, truth):
        if not trainer._network_index:
            hook(trainer, images)
        return step(trainer, images, truth)

    monkeypatch.setattr(Trainer, "step", hooked)


def spawn(line, *launcher):
    words = [sys.executable, *launcher, "-m", "dusknet", *line.split()]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
