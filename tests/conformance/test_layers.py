import pytest
import torch
from support.recordings import Case, case_names, error

import dusknet
from dusknet.devices import compute_on
from dusknet.formats.weights import read_weights
from dusknet.graph.compile import Target
from dusknet.inference.engine import Engine

every_case = pytest.mark.parametrize("name", case_names("layers"))


def test_no_case_drops_out_unnoticed():
    counts = [len(case_names(group)) for group in ("layers", "training", "postprocess")]
    assert counts == [141, 68, 6]


@every_case
def test_every_layers_output(recordings, name, device):
    case = Case(recordings / "layers" / name)
    with compute_on(device):
        outputs = case.network().eval().to(device).layer_outputs(case.arrays["input"].to(device))
    wanted = {key: array for key, array in case.arrays.items() if key.startswith("output_")}
    errors = {key: error(outputs[int(key[7:])], array) for key, array in wanted.items()}
    assert errors and all(value <= case.tolerance for value in errors.values()), errors


@every_case
def test_folding_changes_no_output(recordings, name, device):
    case = Case(recordings / "layers" / name)
    files = case.folder / "net.cfg", case.folder / "net.weights"
    model = dusknet.load(*files, device=device, precision="fp32", dialect=case.notes.get("dialect"))
    x = case.arrays["input"]
    for got, want in zip(model(x), case.network().eval()(x), strict=True):
        assert error(got, want) <= case.tolerance


@pytest.mark.parametrize("name", ["c32", "c32_stride2", "c5", "stack"])
@pytest.mark.parametrize("kernels", ["", "plain"])
def test_darknets_packed_padding(recordings, name, device, kernels, monkeypatch):
    monkeypatch.setenv("DUSKNET_KERNELS", kernels)
    case = Case(recordings / "layers" / f"conv_xnor_{name}")
    wanted = {int(key[14:]): a for key, a in case.arrays.items() if key.startswith("packed_")}
    engine = Engine(
        case.network(), Target.from_options(device, "fp32", xnor_padding=-1), list(wanted)
    )
    for got, want in zip(engine(case.arrays["input"]), wanted.values(), strict=True):
        assert error(got, want) <= case.tolerance


@every_case
def test_saving_keeps_every_float(recordings, name, tmp_path):
    case = Case(recordings / "layers" / name)
    net = case.network()
    net.save_weights(tmp_path / "saved.weights")
    (original, _), (saved, _) = map(
        read_weights, (case.folder / "net.weights", tmp_path / "saved.weights")
    )
    assert saved.seen == original.seen
    if original.transposed:  # A transposed file is saved in the current layout.
        again = case.network(tmp_path / "saved.weights")
        assert all(map(torch.equal, again.parameters(), net.parameters()))
    else:
        assert saved.values.tobytes() == original.values.tobytes()
