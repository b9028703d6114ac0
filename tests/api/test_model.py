import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.projects import edit
from support.recordings import error

import dusknet

IMAGE = "images/0.png"


@pytest.fixture
def model(project, device):
    return dusknet.load("net.cfg", "net.weights", names="obj.names", device=device)


def test_a_transparent_array_is_laid_on_white_as_a_file_is(model):
    pixels = np.array(Image.open(IMAGE).convert("RGBA"))
    pixels[:, :30, 3] = 0
    Image.fromarray(pixels).save("transparent.png")
    array, file, opaque = map(list, model.detect([pixels, "transparent.png", IMAGE]))
    assert array == file != opaque


def test_a_url_is_refused_without_showing_its_password(model):
    with pytest.raises(dusknet.DusknetError, match=r"^http://localhost/a\.jpg: is a URL"):
        model.detect("http://me:secret@localhost/a.jpg")


def test_a_path_an_array_and_a_pil_image_agree(model):
    picture = Image.open(IMAGE)
    forms = [IMAGE, Path(IMAGE), np.asarray(picture), picture, np.asarray(picture.convert("RGBA"))]
    first, *others = model.detect(forms)
    assert len(first) > 0 and all(list(other) == list(first) for other in others)
    assert [d.confidence for d in first] == sorted((d.confidence for d in first), reverse=True)
    assert {(d.class_id, d.name) for d in first} <= {(0, "red"), (1, "green")}
    assert min(d.confidence for d in first) > 0.25 and not model.detect(IMAGE, thresh=0.99)
    assert model.detect([]) == []


def test_boxes_are_in_the_images_pixels(model):
    small, large = (model.detect(np.zeros((60 * k, 80 * k, 3), np.uint8), 0.2) for k in (1, 3))
    assert large[0].box == pytest.approx([3 * edge for edge in small[0].box])


def test_results_plot_save_and_serialise(model):
    found = model.detect(IMAGE)
    found.save("out.png")
    assert np.array_equal(Image.open("out.png"), found.plot())
    assert not np.array_equal(found.plot(), Image.open(IMAGE))
    assert found._repr_png_().startswith(b"\x89PNG")
    first = json.loads(found.to_json())[0]
    assert dusknet.Detection(**first | {"box": tuple(first["box"])}) == found[0]


def test_calling_gives_the_heads_outputs_at_any_size(model):
    net = dusknet.Network.from_cfg("net.cfg").eval()
    net.load_weights("net.weights")
    x = torch.rand(2, 3, 48, 40)
    (output,) = model(x.numpy())
    assert output.dtype == torch.float32 and error(output, net(x)[0]) < 5e-3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dusknet.load("net.cfg", device="tpu"), "unknown device"),
        (lambda: dusknet.load("net.cfg", device="cuda:99"), "no device cuda:99"),
        (lambda: dusknet.load("net.cfg", precision="int8"), "precision"),
        (lambda: dusknet.load("net.cfg", dialect="hank"), "dialect"),
        (lambda: dusknet.load("net.cfg", names=["one"]), "2 classes"),
        (lambda: dusknet.load("net.cfg").detect(np.zeros((9, 9, 3))), "uint8"),
        (lambda: dusknet.load("net.cfg").detect(IMAGE).save("out.xyz"), "image format"),
        (lambda: dusknet.load("net.cfg").detect(IMAGE, thresh=25), "from 0 to 1"),
        (lambda: dusknet.load("net.cfg")(np.zeros((1, 3, 32, 64), np.uint8)), "must be floats"),
        (lambda: dusknet.load("net.cfg", xnor_padding=1), "0 or -1"),
    ],
)
def test_bad_arguments(project, call, cause):
    with pytest.raises(dusknet.DusknetError, match=cause):
        call()


def test_train_returns_the_final_weights(project, capsys):
    path = dusknet.train("obj.data", "net.cfg", quiet=True)
    assert path == Path("backup/net_final.weights") and dusknet.load("net.cfg", path).names == [
        "0",
        "1",
    ]
    assert capsys.readouterr().out == ""


def test_help_and_import_need_no_torch():
    code = "import sys, dusknet.cli.main as m; m.main(['--help']); sys.exit('torch' in sys.modules)"
    assert b"detector train" in subprocess.check_output([sys.executable, "-c", code])


def test_an_unseeded_run_follows_pytorchs_seed(project):
    def weights(seed):
        torch.manual_seed(seed)
        return dusknet.train("obj.data", "net.cfg", device="cpu", quiet=True).read_bytes()

    assert weights(1) == weights(1) != weights(2)


def test_an_input_that_a_route_cannot_join_names_the_line(project):
    edit(
        project / "net.cfg",
        "[maxpool]",
        "[maxpool]\nstride=2\n[upsample]\n[route]\nlayers=-1,0\n[maxpool]",
    )
    with pytest.raises(dusknet.DusknetError, match=r"net.cfg:\d+: cannot concatenate"):
        dusknet.load("net.cfg")(torch.rand(1, 3, 34, 34))


@pytest.mark.parametrize("letter_box", [False, True])
def test_the_gpus_way_to_detect_agrees_with_the_cpus(project, cuda_path, monkeypatch, letter_box):
    (kernels, device), images = cuda_path, [IMAGE, np.asarray(Image.open(IMAGE))[5:, ::-1]]
    exact = dusknet.load("net.cfg", "net.weights", device="cpu")
    # The threshold lies in the widest gap between scores, so that rounding moves no box across it.
    every_box = exact.detect(images, thresh=0, nms=0, letter_box=letter_box)
    scores = np.sort([d.confidence for found in every_box for d in found[:40]])
    widest = np.diff(scores[:-20]).argmax()
    options = {"thresh": scores[widest : widest + 2].mean(), "nms": 0.3, "letter_box": letter_box}
    wanted = exact.detect(images, **options)
    assert 5 < sum(map(len, wanted)) < sum(map(len, exact.detect(images, **options | {"nms": 0})))
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: kernels)
    monkeypatch.delattr("dusknet.inference.detector.select_boxes")
    monkeypatch.delattr("dusknet.inference.detector.to_input")
    model = dusknet.load("net.cfg", "net.weights", device=device, precision="fp16")
    for run in range(3):  # lowered, captured, replayed
        with torch.inference_mode(run == 0):
            found = model.detect(images, **options)
    for got, want in zip(found, wanted, strict=True):
        got, want = (
            np.array([[d.class_id, d.confidence * 100, *d.box] for d in x]) for x in (got, want)
        )
        distances = np.abs(got[:, None] - want).max(2)
        assert len(got) == len(want) and max(distances.min(0).max(), distances.min(1).max()) < 0.5


def test_a_result_plots_after_its_array_is_reused(model):
    pixels = np.array(Image.open(IMAGE))
    found = model.detect(pixels)
    before, pixels[:] = found.plot(), 0
    assert np.array_equal(found.plot(), before)
