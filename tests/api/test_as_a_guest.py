"""dusknet inside someone else's program: its generators, forks, pickles, arrays and memory."""

import copy
import os
import pickle
import random
import subprocess
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.projects import edit

import dusknet
from dusknet import DusknetError, darknet

IMAGE = "images/0.png"


def generator_states():
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    states = [torch.get_rng_state(), *gpus]
    return [s.tolist() for s in states], pickle.dumps(np.random.get_state()), random.getstate()


@pytest.fixture
def model(project, device):
    return dusknet.load("net.cfg", "net.weights", "obj.names", device=device)


def test_seeded_training_leaves_the_generators_alone(project, device):
    edit(project / "net.cfg", "[maxpool]", "[dropout]\nprobability=0.2\n[maxpool]")
    edit(project / "net.cfg", "[net]", "[net]\ngaussian_noise=20")
    before = generator_states()
    dusknet.train("obj.data", "net.cfg", seed=5, map=True, device=device)
    assert generator_states() == before


def test_unseeded_training_draws_only_its_seed(project, device):
    torch.manual_seed(3)
    torch.randint(2**32, ())
    expected = generator_states()
    torch.manual_seed(3)
    dusknet.train("obj.data", "net.cfg", device=device, quiet=True)
    assert generator_states() == expected


def test_failed_training_leaves_the_generators_alone(project):
    before = generator_states()
    with pytest.raises(DusknetError):
        dusknet.train("obj.data", "net.cfg", "missing.weights", seed=5, quiet=True)
    assert generator_states() == before


def test_loading_weights_and_running_draw_no_random_numbers(project, device):
    before = generator_states()
    model = dusknet.load("net.cfg", "net.weights", device=device)
    model.detect(IMAGE)
    model.explain()
    model.export("net.onnx")
    darknet.load_net(b"net.cfg", b"net.weights")
    assert generator_states() == before


FORKING = """
import os, signal, sys, threading
import numpy as np, torch, dusknet

torch.set_num_threads(2)
detector = dusknet.load("net.cfg", "net.weights", device=sys.argv[1])
classifier = dusknet.load("c.cfg", device=sys.argv[1])
photo = np.random.default_rng(0).integers(256, size=(600, 800, 3), dtype=np.uint8)
x = torch.rand(8, 3, 128, 128)

def results():
    return list(detector.detect(photo)), classifier.classify(photo), detector(x)[0].tolist()

def check_in_child():
    if (child := os.fork()) == 0:
        signal.alarm(40)
        try:
            print(results() == expected, torch.get_num_threads(), flush=True)
        except dusknet.DusknetError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

expected = results()
check_in_child()
with detector.engine.plan((1, 3, 32, 64)):  # as if another thread were in the middle of a call
    check_in_child()
print(results() == expected, torch.get_num_threads())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_hang(classifier_project, project, device):
    command = [sys.executable, "-c", FORKING, device.type]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *children, parent = result.stdout.splitlines()
    expected = "True 2" if device.type == "cpu" else "use the spawn start method"
    assert parent == "True 2" and [line.endswith(expected) for line in children] == [True] * 2


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pickle.loads(ForkingPickler.dumps(x)),
    ],
    ids=["deepcopy", "pickle", "multiprocessing"],
)
def test_models_and_results_can_be_copied(model, duplicate):
    found = model.detect(IMAGE)
    other = duplicate(model)
    assert (other.names, other.device) == (model.names, model.device)
    assert list(other.detect(IMAGE)) == list(model.detect(IMAGE)) == list(found) != []
    assert list(duplicate(found)) == list(found) and duplicate(found).plot() == found.plot()


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, ::-1], lambda x: x[::-1], read_only, lambda x: x.astype(">f4")],
    ids=["channels flipped", "batch flipped", "read-only", "big-endian"],
)
def test_any_float_array_is_taken(model, device, view):
    rng = np.random.default_rng(0)
    x = view(rng.random((4, 3, 32, 64), np.float32))
    truth = view(np.tile(np.float32([0.5, 0.5, 0.3, 0.3, 1]), (4, 1, 1)))
    contiguous = [np.array(each, np.float32, order="C") for each in (x, truth)]
    net = dusknet.Network.from_cfg("net.cfg").to(device)
    first, second = (dusknet.Trainer(copy.deepcopy(net)) for _ in range(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not writable")
        assert torch.equal(model(x)[0], model(contiguous[0])[0])
        assert float(first.step(x, truth)) == pytest.approx(
            float(second.step(*contiguous)), rel=1e-3
        )


def test_a_flipped_image_of_one_row_is_taken(model):
    row = np.full((1, 40, 3), 200, np.uint8)
    assert list(model.detect(row[::-1])) == list(model.detect(row))


def test_names_may_come_from_a_data_file(project):
    for names in "obj.data", Path("obj.data"):
        assert dusknet.load("net.cfg", "net.weights", names).names == ["red", "green"]


def test_results_of_files_keep_no_pixels_and_plot_from_any_folder(model, monkeypatch):
    expected = model.detect(Image.open(IMAGE)).plot()
    (found,) = model.detect([IMAGE], thresh=0.25)
    (empty,) = model.detect([IMAGE], thresh=1)
    assert len(pickle.dumps(empty)) < 80 * 60
    monkeypatch.chdir("images")
    assert found.plot() == expected


@pytest.mark.parametrize("change", [Path.unlink, Image.new("RGB", (8, 8)).save])
def test_a_changed_file_is_not_plotted(model, change):
    found = model.detect(IMAGE)
    change(Path(IMAGE))
    with pytest.raises(DusknetError, match=r"0\.png: has been changed or removed"):
        found.plot()
