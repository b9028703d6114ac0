from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from dusknet import darknet
from dusknet.darknet.networks import Net


@pytest.fixture
def net(project):
    return darknet.load_net("net.cfg", "net.weights")


def boxes(net):
    return [r.objectness for r in darknet.get_network_boxes(net, 80, 60, 0.1, 0.5, None, 0, None)]


def with_detect_image(net, path):
    return darknet.detect_image(net, ["red", "green"], darknet.load_image(path), thresh=0.1)


def with_detect(net, path):
    return darknet.detect(net, darknet.load_meta("obj.data"), path, thresh=0.1)


def with_predict_image(net, path):
    darknet.predict_image(net, darknet.load_image(path))
    return boxes(net)


def with_a_batch(net, path):
    image = darknet.load_image(path, 64, 32)
    (entry,) = darknet.network_predict_batch(net, image, 1, 80, 60, 0.1, 0.5, None, 0, 0)
    return [record.objectness for record in entry.dets]


@pytest.mark.parametrize("find", [with_detect_image, with_detect, with_predict_image, with_a_batch])
def test_each_thread_gets_its_own_boxes(net, monkeypatch, find):
    paths = ["images/0.png", "images/1.png"]
    expected = [find(net, path) for path in paths]
    assert expected[0] != expected[1]
    both_have_run, records = Barrier(2, timeout=60), Net.decode

    def records_after_both(*arguments, **keywords):
        both_have_run.wait()
        return records(*arguments, **keywords)

    monkeypatch.setattr(Net, "decode", records_after_both)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(find, [net] * 2, paths)) == expected


def test_one_thread_may_predict_and_another_read_the_boxes(net):
    expected = with_predict_image(net, "images/0.png")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(boxes, net).result() == expected
