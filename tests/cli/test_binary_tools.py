"""`pack`, `explain` and `speed`."""

import re
from pathlib import Path

import pytest
import torch
from support.binary_networks import FLOAT, LAST, XNOR, make_binary_network
from support.projects import edit

import dusknet

SAMPLES = Path(__file__).parents[1] / "formats/samples"
PACK = "pack made.cfg made.weights made.packed"


@pytest.fixture
def packed(project, run):
    sections = FLOAT(8) + " binary=1", XNOR(33), XNOR(8) + " flipped=1", LAST
    make_binary_network(project, *sections).save_weights("made.weights")
    assert run(PACK).code == 0
    return Path("made.packed")


def test_packed_weights_give_identical_results(packed, device):
    x = torch.rand(2, 3, 12, 20)
    whole, small = (dusknet.load("made.cfg", w, device=device)(x) for w in ("made.weights", packed))
    assert torch.equal(*whole, *small)
    assert packed.stat().st_size < Path("made.weights").stat().st_size / 8


def test_packing_twice_changes_nothing(packed, run):
    assert run("pack made.cfg made.packed again").code == 0
    assert Path("again").read_bytes() == packed.read_bytes()


def test_version_1_still_opens():
    cfg, weights, packed = (SAMPLES / f"binary.{end}" for end in ("cfg", "weights", "v1.packed"))
    x = torch.rand(2, 3, 12, 20)
    assert torch.equal(*dusknet.load(cfg, weights)(x), *dusknet.load(cfg, packed)(x))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data[:10], "damaged or cut short"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "damaged or cut short"),
        (lambda data: data[:8] + b"\3" + data[9:], "format 3.*upgrade"),
    ],
)
def test_a_bad_file_is_refused(packed, damage, cause):
    packed.write_bytes(damage(packed.read_bytes()))
    with pytest.raises(dusknet.DusknetError, match=f"made.packed: .*{cause}"):
        dusknet.load("made.cfg", packed)


def test_the_float_network_does_not_take_packed_weights(packed):
    edit(Path("made.cfg"), "xnor=1", "")
    with pytest.raises(dusknet.DusknetError, match="another cfg"):
        dusknet.load("made.cfg", packed)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pack made.cfg made.weights made.weights", "would be lost"),
        ("pack net.cfg net.weights out", "nothing to pack"),
        ("partial made.cfg made.packed out 1", "lost the real weights"),
        ("rgbgr made.cfg made.packed out", "lost the real weights"),
        ("detector train obj.data net.cfg made.packed", "lost the real weights"),
        ("speed made.cfg 0", "cannot be 0"),
    ],
)
def test_refusals(packed, run, line, cause):
    result = run(line)
    assert result.code == 1 and cause in result.err


def test_explain_names_each_steps_kernel(packed, run, device):
    out = run(f"explain made.cfg -device {device}").out
    kernel = "Numba" if device.type == "cpu" else "CUDA"
    assert re.search(rf"\n1 +xnor 3x3/1 +20 x 12 x 33 bits +{kernel}", out)
    assert dusknet.load("made.cfg", device=device).explain() in out


def test_speed_times_each_step_and_the_whole(packed, run, device):
    out = run(f"speed made.cfg 3 -batch 2 -device {device}").out
    assert re.search(r"\n2 +xnor .* floats +\d+\.\d{3} ", out)
    assert re.search(r"Median of 3 passes: [\d.]+ ms, [\d,.]+ images/s", out)


def test_darknet53_packs_fifteen_times_smaller(reference_data, project, run):
    (cfg,) = reference_data.glob("conformance/zoo/alexeyab/**/darknet53_448_xnor.cfg")
    dusknet.Network.from_cfg(cfg).save_weights("whole")
    assert run("pack", cfg, "whole", "small").code == 0
    assert Path("whole").stat().st_size >= 15 * Path("small").stat().st_size
