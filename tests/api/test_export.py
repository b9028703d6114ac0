import json
import logging
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.projects import cfg_text
from support.recordings import Case, error

import dusknet
from dusknet import Network
from dusknet.formats.images import read_image


def exported(model, path, x, **options):
    model.export(path, **options)
    onnx.checker.check_model(proto := onnx.load(path))
    assert {node.domain for node in proto.graph.node} == {""}
    return onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})


def decoded(cfg, outputs):
    boxes, objectness, probabilities = Network.from_cfg(cfg).decode(outputs)
    return boxes, objectness[..., None] * probabilities


@pytest.mark.parametrize(
    "name",
    ["conv_xnor_stack", "detection_softmax", "gaussian_yolo", "deconv_size4_padding1", "local_pad"],
)
def test_raw_gives_the_models_outputs(recordings, tmp_path, name):
    case = Case(recordings / "layers" / name)
    model = dusknet.load(case.folder / "net.cfg", case.folder / "net.weights", device="cpu")
    x = case.arrays["input"][[0, -1, 0]]
    for got, want in zip(exported(model, tmp_path / "a.onnx", x, raw=True), model(x), strict=True):
        assert got.shape == want.shape and error(got, want) < 1e-4


def test_boxes_and_scores_are_those_that_detect_finds(project, run):
    assert run("export net.cfg net.weights a.onnx -names obj.data").code == 0
    session = onnxruntime.InferenceSession("a.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == ["red", "green"]
    assert str(Path(dusknet.__file__).parent).encode() not in Path("a.onnx").read_bytes()
    pixels = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
    x = pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255
    (boxes,), (scores,) = session.run(["boxes", "scores"], {"images": x})
    best = dusknet.load("net.cfg", "net.weights", device="cpu").detect(pixels, 0.01)[0]
    row, class_id = np.unravel_index(scores.argmax(), scores.shape)
    assert (class_id, scores[row, class_id]) == (
        best.class_id,
        pytest.approx(best.confidence, abs=1e-5),
    )
    assert 64 * (boxes[row, 0] - boxes[row, 2] / 2) == pytest.approx(best.box[0], abs=1e-3)


def test_end_to_end_stores_the_threshold(project, run):
    assert run("export net.cfg net.weights a.onnx -end_to_end -thresh 0.1").code == 0
    pixels = read_image("images/0.png")
    boxes, _, _ = onnxruntime.InferenceSession("a.onnx").run(None, {"image": pixels})
    wanted = dusknet.load("net.cfg", "net.weights", device="cpu").detect(pixels, 0.1)
    assert len(boxes) == len(wanted) > 0


@pytest.mark.parametrize("words", ["a.weights", "a.safetensors", "a.onnx -raw"])
def test_only_an_onnx_file_is_end_to_end(project, run, words):
    assert "can be end to end" in run(f"export net.cfg net.weights {words} -end_to_end").err


@pytest.mark.parametrize("out", ["net.tflite", "net"])
def test_an_unknown_suffix_is_refused(project, run, out):
    Path(out).write_bytes(b"earlier")
    assert "must end in .onnx" in run("export missing.cfg net.weights", out).err
    with pytest.raises(dusknet.DusknetError, match=r"must end in \.onnx"):
        dusknet.load("net.cfg", "net.weights").export(out)
    assert Path(out).read_bytes() == b"earlier"


def test_the_callers_logging_stays_disabled(project):
    logging.disable(logging.CRITICAL)
    try:
        dusknet.load("net.cfg", "net.weights").export("a.onnx")
        assert not logging.getLogger("host").isEnabledFor(logging.CRITICAL)
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    "layer",
    [
        "[rnn] output=4 hidden=6 shortcut=1",
        "[gru] output=4",
        "[lstm] output=4 batch_normalize=1",
        "[crnn] output=4 hidden=6 pad=1 batch_normalize=1",
        "[crnn] output=4 pad=1 xnor=1",
        "[conv_lstm] output=4 pad=1 peephole=1 groups=2",
    ],
)
def test_recurrent_layers_take_any_batch(tmp_path, layer):
    cfg = tmp_path / "net.cfg"
    cfg.write_text(cfg_text("[net] width=5 height=4 channels=2", layer, layer))
    model, x = dusknet.load(cfg, device="cpu"), torch.rand(3, 2, 4, 5)
    (got,), (want,) = exported(model, tmp_path / "a.onnx", x, raw=True), model(x)
    assert got.shape == want.shape and error(got, want) < 1e-4


@pytest.mark.parametrize(
    "name", ["yolov4-tiny", "yolov7-tiny", "tiny-yolo-voc", "yolov3-tiny_xnor"]
)
def test_public_detectors(zoo_model, tmp_path, name):
    cfg, weights, x = zoo_model(f"alexeyab/{name}.cfg")
    model, path = dusknet.load(cfg, weights, device="cpu"), tmp_path / "a.onnx"
    wanted = decoded(cfg, model(x))
    for got, want in zip(exported(model, path, x), wanted, strict=True):
        assert error(got, want) < 1e-3
    if name == "yolov4-tiny" and cv2.getVersionMajor() >= 5:  # The manual promises OpenCV 5.
        net = cv2.dnn.readNetFromONNX(str(path))
        net.setInput(x.numpy())
        for got, want in zip(net.forward(["boxes", "scores"]), wanted, strict=True):
            assert error(got, want) < 1e-3


@pytest.mark.parametrize(("name", "side"), [("yolo-fastest-1.1", 320), ("tiny", 224)])
def test_trained_models(reference_data, tmp_path, name, side):
    cfg, weights = (reference_data / f"data/models/{name}.{end}" for end in ("cfg", "weights"))
    photo = cv2.resize(cv2.imread(str(reference_data / "data/photos/dog.jpg")), (side, side))
    model, x = (
        dusknet.load(cfg, weights, device="cpu"),
        torch.tensor(photo).permute(2, 0, 1)[None] / 255,
    )
    wanted = model(x) if name == "tiny" else decoded(cfg, model(x))
    for got, want in zip(exported(model, tmp_path / "a.onnx", x), wanted, strict=True):
        assert error(got, want) < 1e-3


def test_a_threshold_for_a_classifier_gets_a_warning(project, run):
    Path("mean.cfg").write_text(cfg_text("[net] width=4 height=4 channels=3", "[avgpool]"))
    dusknet.load("mean.cfg").save("mean.safetensors")
    assert "is not a detector" in run("export mean.safetensors a.safetensors -thresh 0.5").err


def test_a_dash_exports_random_weights(project, run):
    assert "the network's are random" in run("export net.cfg - random.safetensors").err
    assert dusknet.load("random.safetensors").names == ["0", "1"]
    assert "WEIGHTS or OUT is missing" in run("export net.cfg a.safetensors").err


def test_the_folder_is_made_or_refused_before_the_slow_export(project, run, monkeypatch):
    folders = []
    monkeypatch.setattr(
        "dusknet.graph.onnx_export.export_onnx", lambda *_: folders.append(Path("new/er").is_dir())
    )
    assert "cannot be used as a folder" in run("export net.cfg net.weights net.cfg/a.onnx").err
    assert run("export net.cfg net.weights new/er/a.onnx").code == 0 and folders == [True]
    assert run("export net.cfg net.weights other/a.safetensors").code == 0
