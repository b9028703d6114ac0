"""Saving and loading model files, and converting them to and from Darknet's files."""

import pickle
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import dusknet
from dusknet.formats.model_file import read_model_file, write_model_file

SAMPLES = Path(__file__).parents[1] / "formats/samples"
SAMPLE = SAMPLES / "classifier.v1.safetensors"


def test_a_model_file_restores_the_model_and_its_thresholds(project):
    model = dusknet.load("net.cfg", "net.weights", "obj.names", device="cpu")
    model.thresh, model.nms, model.names[0] = 0.01, 0.2, "crimson"
    model.save("a.safetensors")
    Path("net.cfg").unlink()
    loaded = pickle.loads(pickle.dumps(dusknet.load("a.safetensors", device="cpu")))
    assert loaded.names == ["crimson", "green"]
    found = list(loaded.detect("images/0.png"))
    assert found and found == list(model.detect("images/0.png", 0.01, 0.2))
    assert not loaded.detect("images/0.png", thresh=1)
    loaded.export("b.weights")
    assert Path("b.names").read_text() == "crimson\ngreen\n"


def test_the_sample_runs_without_its_tree_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = dusknet.load(SAMPLE, device="cpu")
    assert (model.engine.net.dialect.name, model.engine.target.xnor_padding) == ("pjreddie", -1)
    (output,) = model.engine.net(torch.zeros(1, 3, 4, 4))
    assert output.flatten().tolist() == [0.5, 0.5, 1]
    assert dusknet.load(SAMPLE, xnor_padding=0).engine.target.xnor_padding == 0


@pytest.mark.parametrize("header", [None, struct.pack("<4i", 0, 1, 0, 77)])
def test_the_round_trip_gives_the_same_bytes(project, run, header):
    cfg, weights = Path("net.cfg"), Path("net.weights")
    cfg.write_bytes(b"\xef\xbb\xbf# caf\xe9\n" + cfg.read_bytes().replace(b"\n", b"\r\n"))
    Path("net.names").write_bytes("红\r\n\r\ngreen".encode())
    if header:
        weights.write_bytes(header + weights.read_bytes()[20:])
    for _ in range(2):  # A command may repeat itself, because it writes the same bytes.
        assert run("export net.cfg net.weights a.safetensors").code == 0
        assert run("export a.safetensors b.weights").out == "Wrote b.weights, b.cfg, b.names\n"
    for suffix in "cfg", "weights", "names":
        assert Path(f"b.{suffix}").read_bytes() == Path(f"net.{suffix}").read_bytes()


def test_packed_weights_stay_packed(tmp_path):
    dusknet.load(SAMPLES / "binary.cfg", SAMPLES / "binary.v1.packed").save(
        path := tmp_path / "a.safetensors"
    )
    weights, _ = dusknet.load(path).export(tmp_path / "b.weights")
    assert weights.read_bytes() == (SAMPLES / "binary.v1.packed").read_bytes()


@pytest.mark.parametrize(
    ("written", "placed"),
    [("data/life.tree", "data/life.tree"), ("../life.tree", "a.1.tree"), ("x.py", "a.1.tree")],
)
def test_a_tree_is_written_only_inside_the_outputs_folder(project, run, written, placed):
    sample = read_model_file(SAMPLE)
    (tree,) = sample.trees.values()
    cfg = sample.cfg.replace("data/life.tree", written)
    write_model_file("a.safetensors", replace(sample, cfg=cfg, trees={written: tree}))
    Path("out").mkdir()
    warning = "cannot store thresh=0.3, nms=0.6, dialect=pjreddie, xnor_padding=-1"
    assert warning in run("export a.safetensors out/a.weights").err
    assert run("export out/a.cfg out/a.weights b.safetensors").code == 0
    assert read_model_file("b.safetensors").trees == {placed: tree}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export a.safetensors net.weights", "net.cfg: exists already"),
        ("export a.safetensors obj.weights", "obj.names: exists already"),
        ("export net.cfg net.weights a.safetensors", "a.safetensors: exists already"),
        ("export net.cfg b.weights", "WEIGHTS or OUT is missing"),
        ("export a.safetensors net.weights b.onnx", "leave out net.weights"),
        ("export a.safetensors b.safetensors -raw", "only an .onnx file"),
    ],
)
def test_a_refused_export_changes_nothing(project, run, line, message):
    shutil.copy(SAMPLE, "a.safetensors")
    before = {path: path.read_bytes() for path in project.glob("*.*")}
    assert message in run(line).err
    assert {path: path.read_bytes() for path in project.glob("*.*")} == before


def test_darknets_commands_take_a_model_file_as_weights_but_not_as_a_cfg(project, run):
    dusknet.load("net.cfg", "net.weights", "obj.names").save("m.safetensors")
    expected = run("detector map obj.data net.cfg net.weights").map
    assert run("detector map obj.data net.cfg m.safetensors").map == expected
    refused = run("detector test obj.data m.safetensors images/0.png")
    assert refused.code == 1 and "m.safetensors: is a model file" in refused.err
