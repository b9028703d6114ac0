"""An end-to-end ONNX file gives, in ONNX Runtime, what `detect` or `classify` gives."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.projects import cfg_text

import dusknet
from dusknet.formats.images import convert_channels, read_image
from dusknet.inference.detector import DetectOptions
from dusknet.inference.end_to_end import export_end_to_end

SIZES = (24, 40), (61, 47), (24, 333), (2, 3), (1, 1), (2, 5000), (3000, 2)
NET = "[net] width=40 height=24 channels=3"
CONV = "[convolutional] size=5 stride=4 pad=1 activation=linear filters="
YOLO = "[yolo] classes=3 num=2 anchors=10,10,20,14"


def make_images(sizes=SIZES):
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


def load(folder, *sections, edit=lambda net: None, **options):
    (folder / "net.cfg").write_text(cfg_text(*sections))
    net = dusknet.Network.from_cfg(folder / "net.cfg")
    with torch.no_grad():
        edit(net)
    net.save_weights(folder / "net.weights")
    return dusknet.load(folder / "net.cfg", folder / "net.weights", device="cpu", **options)


def export(model, folder):
    path = folder / "a.onnx"
    export_end_to_end(model.engine, model.names, path, DetectOptions(model.thresh, model.nms))
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    assert [each.domain for each in proto.opset_import] == [""] and not proto.functions
    assert str(Path(dusknet.__file__).parent).encode() not in path.read_bytes()
    return onnxruntime.InferenceSession(path)


def compare(model, session, images):
    """Assert that both find the same boxes, and return how many each image has."""
    counts = []
    for image in images:
        boxes, scores, class_ids = session.run(["boxes", "scores", "class_ids"], {"image": image})
        wanted = list(model.detect(image))
        assert boxes.shape == (len(wanted), 4) and class_ids.dtype == np.int64
        assert scores == pytest.approx([each.confidence for each in wanted], abs=1e-3)
        assert (np.diff(scores) <= 0).all()
        # Rounding may swap boxes whose scores are nearly equal, so each is looked up.
        for each in wanted:
            is_like = (class_ids == each.class_id) & (abs(scores - each.confidence) < 1e-3)
            assert abs(boxes[is_like] - each.box).max(1).min() < 0.5
        counts.append(len(wanted))
    return counts


@pytest.mark.parametrize(
    ("net", "filters", "head", "dialect"),
    [
        ("channels=1", 16, f"{YOLO} nms_kind=greedynms scale_x_y=1.2", None),
        ("letter_box=1", 16, f"{YOLO} nms_kind=diounms beta_nms=0.9 new_coords=1", None),
        ("", 16, "[region] classes=3 num=2 anchors=3,3,5,4 softmax=1", "pjreddie"),
        ("", 24, YOLO.replace("yolo", "Gaussian_yolo"), None),
    ],
)
def test_the_boxes_are_detects(tmp_path, net, filters, head, dialect):
    model = load(tmp_path, f"{NET} {net}", f"{CONV}{filters}", head, dialect=dialect)
    model.thresh, model.nms = 0.1, 0.3
    # In an image of one pixel, rounding would decide between boxes of equal scores.
    images = make_images([size for size in SIZES if size != (1, 1)])
    counts = compare(model, export(model, tmp_path), images)
    assert 0 < counts[0] < len(model.detect(images[0], nms=0))


@pytest.mark.parametrize(("kind", "nms"), [("default", 0.2), ("diounms", 0.2), ("diounms", 0)])
def test_ties_infinite_boxes_and_no_boxes(tmp_path, kind, nms):
    def edit(net):
        conv = net.layers[0]
        conv.weight.zero_()
        conv.weight[[4, 12], 0, 2, 2] = 8  # Objectness follows red, and all classes score alike.
        conv.bias[[4, 12]] = -4
        conv.bias[10] = 100  # The second anchor's boxes are infinitely wide.

    model = load(tmp_path, NET, f"{CONV}16", f"{YOLO} nms_kind={kind}", edit=edit)
    model.nms = nms
    session, white = export(model, tmp_path), np.full((1, 1, 3), 255, np.uint8)
    in_white, in_black = compare(model, session, [white, 0 * white])
    assert in_black == 0 and (0 < in_white < 180 if nms else in_white == 180)
    boxes, _, class_ids = session.run(None, {"image": white})
    assert class_ids.tolist() == [each.class_id for each in model.detect(white)]
    assert np.allclose(boxes, [each.box for each in model.detect(white)], atol=1e-5)
    metadata = session.get_modelmeta().custom_metadata_map
    assert {key: json.loads(value) for key, value in metadata.items()} == {
        "names": ["0", "1", "2"],
        "thresh": 0.25,
        "nms": nms,
    }


def test_gray_pixels_are_rounded_as_in_detect(tmp_path):
    def edit(net):
        net.layers[0].weight.copy_(255 * torch.eye(1024).view_as(net.layers[0].weight))

    sections = "[net] width=32 height=32 channels=1", "[connected] output=1024 activation=linear"
    session = export(load(tmp_path, *sections, edit=edit), tmp_path)
    for image in make_images([(32, 32)] * 50):
        levels, pixels = session.run(None, {"image": image})
        assert (levels.round() == convert_channels(image, 1).ravel()[pixels]).all()


@pytest.mark.parametrize("dialect", ["alexeyab", "pjreddie"])
def test_a_classifier_ranks_all_classes(tmp_path, dialect):
    layers = "[connected] output=5 activation=linear", "[softmax]"
    model = load(tmp_path, NET, *layers, dialect=dialect)
    session = export(model, tmp_path)
    for image in make_images(SIZES[:5]):
        scores, class_ids = session.run(["scores", "class_ids"], {"image": image})
        wanted = model.classify(image)
        assert class_ids.tolist() == [each.class_id for each in wanted]
        assert scores == pytest.approx([each.confidence for each in wanted], abs=1e-4)


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ((NET, f"{CONV}3"), "neither a detector nor a classifier"),
        ((f"{NET} channels=4", f"{CONV}16", YOLO), "channels=1 or channels=3"),
    ],
)
def test_other_networks_are_refused(tmp_path, sections, cause):
    with pytest.raises(dusknet.DusknetError, match=cause):
        export(load(tmp_path, *sections), tmp_path)
    assert not (tmp_path / "a.onnx").exists()


def test_yolo_fastest_on_coco(reference_data, tmp_path):
    stem = reference_data / "data/models/yolo-fastest-1.1"
    model = dusknet.load(f"{stem}.cfg", f"{stem}.weights", device="cpu")
    photos = map(read_image, sorted((reference_data / "data/coco/images").glob("*.jpg")))
    assert sum(compare(model, export(model, tmp_path), photos)) > 190
