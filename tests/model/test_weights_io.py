import struct
from functools import partial
from pathlib import Path

import onnx
import pytest
import torch
from support.projects import TINY_CFG, edit, network_from

from dusknet import DusknetError, Network

FIRST_LAYER = 20 + 4 * (4 * 8 + 8 * 27)


def load(data, **options):
    Path("other.weights").write_bytes(data)
    net = Network.from_cfg("net.cfg")
    return net, net.load_weights("other.weights", **options)


def test_the_header_is_darknets(project):
    net = Network.from_cfg("net.cfg")
    net.seen = 2**33
    net.save_weights("saved.weights")
    assert struct.unpack_from("<3iQ", Path("saved.weights").read_bytes()) == (0, 2, 5, 2**33)


def test_a_partial_file_fills_the_first_layers_only_on_request(project):
    data = Path("net.weights").read_bytes()
    (whole, all_layers), (net, layers) = load(data), load(data[:FIRST_LAYER], partial=True)
    assert (all_layers, layers) == (5, 2)
    assert torch.equal(net.layers[0].weight, whole.layers[0].weight)
    assert not torch.equal(net.layers[2].weight, whole.layers[2].weight)
    with pytest.raises(DusknetError, match="only the first layers"):
        load(data[:FIRST_LAYER])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[: FIRST_LAYER + 6], "cut short"),
        (lambda data: data + b"\0", "another cfg"),
        (lambda data: data[:-4] + struct.pack("<f", float("nan")), "layer 3 holds NaN"),
    ],
)
def test_damage_is_refused(project, damage, cause):
    with pytest.raises(DusknetError, match=f"other.weights: .*{cause}"):
        load(damage(Path("net.weights").read_bytes()), partial=True)


def save_onnx(path):
    onnx.save(
        onnx.helper.make_model(
            onnx.helper.make_graph([], "g", [], []), producer_name="pytorch", doc_string="\0"
        ),
        path,
    )


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (partial(torch.save, {"w": torch.ones(9)}), "a PyTorch"),
        (partial(torch.save, [torch.ones(9)], _use_new_zipfile_serialization=False), "a PyTorch"),
        (save_onnx, "an ONNX"),
        (lambda path: Path(path).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "a Keras"),
    ],
)
def test_another_frameworks_model_is_named(project, run, save, name):
    save("best.bin")
    for command in (
        "detector map obj.data net.cfg best.bin",
        "predict best.bin images",
        "evaluate best.bin images",
        "train images -model best.bin",
    ):
        assert f"error: best.bin: is {name}" in run(command).err


@pytest.mark.parametrize("anchors", ["0,0, 24,16\nnum=2", "10,0, 24,16\nnum=9\nmask=0,1"])
def test_anchors_that_darknet_accepts_can_be_trained(project, run, anchors):
    edit(project / "net.cfg", "10,10, 24,16\nnum=2", anchors)
    assert run("detector train obj.data net.cfg -nogpu").code == 0
    assert Network.from_cfg("net.cfg").load_weights("backup/net_final.weights") == 5
    assert run("new images -from net.cfg").code == 0


def test_a_parameter_that_no_file_would_hold_stops_the_saving(tmp_path):
    net = network_from(tmp_path, TINY_CFG)
    net.layers[1].gain = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(DusknetError, match="no place for the parameter gain"):
        net.save_weights(tmp_path / "net.weights")
