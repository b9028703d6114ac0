from pathlib import Path

import numpy as np
import pytest

import dusknet
from dusknet import DusknetError, darknet
from dusknet.formats.images import read_image

IMAGE = "images/0.png"


@pytest.fixture
def loaded(project, monkeypatch):
    monkeypatch.setattr("dusknet.darknet.networks.Net.device", "cpu")
    return darknet.load_network("net.cfg", "obj.data", "net.weights")


def test_detect_image_finds_what_detect_does(loaded, capsys):
    net, names, colours = loaded
    image, pixels = darknet.make_image(80, 60, 3), read_image(IMAGE)
    darknet.copy_image_from_bytes(image, pixels.tobytes())
    got = darknet.detect_image(net, names, image, thresh=0.255)
    want = dusknet.load("net.cfg", "net.weights", names, device="cpu").detect(IMAGE, 0.255)
    assert len(got) == len(want) > 1 and [each[1] for each in got] == sorted(
        each[1] for each in got
    )
    name, percent, box = got[-1]
    assert (name, percent) == (want[0].name, str(round(100 * want[0].confidence, 2)))
    assert darknet.bbox2points(box) == tuple(map(round, want[0].box))

    assert (
        darknet.draw_boxes(got, pixels, colours) is pixels and (pixels != read_image(IMAGE)).any()
    )
    darknet.print_detections(got[-1:], True)
    assert capsys.readouterr().out.startswith(
        f"\nObjects:\n{name}: {percent}%    (left_x: {box[0]:.0f} "
    )
    with pytest.raises(DusknetError, match="takes 14400 bytes"):
        darknet.copy_image_from_bytes(image, b"short")
    darknet.free_image(image)


def test_the_low_level_calls_and_a_batch_agree(loaded):
    net, names, _ = loaded
    size, count = (
        (darknet.network_width(net), darknet.network_height(net)),
        darknet.pointer(darknet.c_int()),
    )
    images = [darknet.load_image(f"images/{n}.png".encode(), *size) for n in range(2)]
    darknet.predict_image(net, images[1])
    alone = darknet.get_network_boxes(net, 80, 60, 0.255, 0.5, None, 0, count, 0)

    both = np.array([image.data[: 3 * 64 * 32] for image in images], np.float32)
    batch = darknet.IMAGE(80, 60, 3, both.ctypes.data_as(darknet.POINTER(darknet.c_float)))
    _, second = darknet.network_predict_batch(net, batch, 2, 80, 60, 0.255, 0.5, None, 0, 0)
    assert second.num == count[0] > 0 and second.dets[0].bbox == pytest.approx(
        alone[0].bbox, rel=1e-4
    )

    before = darknet.remove_negatives(alone, names, count[0])
    darknet.do_nms_obj(alone, count[0], 2, 0.1)
    assert 0 < len(darknet.remove_negatives_faster(alone, names, count[0])) < len(before)


def test_pjreddies_detect(loaded):
    meta, net = darknet.load_meta(b"obj.data"), darknet.load_net(b"net.cfg", b"net.weights", 0)
    got = darknet.detect(net, meta, IMAGE.encode(), thresh=0.25, nms=0)
    model = dusknet.load("net.cfg", "net.weights", device="cpu")
    want = model.detect(IMAGE, 0.25, 0, letter_box=True)
    assert [each[1] for each in got] == pytest.approx([each.confidence for each in want], abs=1e-5)
    assert got[0][0] == meta.names[want[0].class_id]
    assert darknet.bbox2points(got[0][2]) == tuple(map(round, want[0].box))


def test_classify(classifier_project):
    dusknet.Network.from_cfg("c.cfg").save_weights("c.weights")
    net, path = (
        darknet.load_net_custom(b"c.cfg", b"c.weights", 0, 1),
        Path("classification/red/0.png"),
    )
    got = darknet.classify(net, darknet.load_meta("c.data"), darknet.load_image(path, 0, 0))
    want = dusknet.load("c.cfg", "c.weights", "labels.txt", dialect="pjreddie").classify(path)
    assert got == [(each.name.encode(), pytest.approx(each.confidence, abs=1e-3)) for each in want]
