import struct
from pathlib import Path

import pytest
import torch
from support.projects import TINY_CFG, network_from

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


def test_a_parameter_that_no_file_would_hold_stops_the_saving(tmp_path):
    net = network_from(tmp_path, TINY_CFG)
    net.layers[1].gain = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(DusknetError, match="no place for the parameter gain"):
        net.save_weights(tmp_path / "net.weights")
