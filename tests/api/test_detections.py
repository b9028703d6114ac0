"""Results as arrays, the forms of image that `detect` takes, and its options."""

import json
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from support.projects import edit

import dusknet
from dusknet import DusknetError
from dusknet.inference.plan import Plan
from dusknet.ops.boxes import iou

IMAGE = "images/0.png"


@pytest.fixture
def model(project, device):
    return dusknet.load("net.cfg", "net.weights", names="obj.names", device=device)


def test_the_arrays_hold_what_iterating_gives(model):
    found = model.detect(IMAGE, 0.2)
    assert found.boxes.shape == (len(found), 4) and len(found) > 5 and found.track_ids is None
    assert found.boxes.tolist() == [list(each.box) for each in found]
    assert found.scores.tolist() == [each.confidence for each in found]
    assert found.class_ids.tolist() == [each.class_id for each in found]
    assert model.detect(IMAGE, 1).boxes.shape == (0, 4)


def test_masks_slices_and_lists_give_detections(model):
    found = model.detect(IMAGE, 0.2)
    items = list(found)
    green = found[found.class_ids == 1]
    assert list(green) == [each for each in items if each.name == "green"] != items
    assert list(found[1:4]) == items[1:4] and list(found[[3, 0]]) == [items[3], items[0]]
    assert found[np.int64(2)] == items[2] and found[-1] == items[-1] and not found[[]]
    assert green.plot() != found.plot() and green.source == IMAGE
    with pytest.raises(IndexError):
        found[np.ones(len(found) + 1, bool)]


def test_to_dict_is_ready_for_json(model):
    found = model.detect(IMAGE, 0.2)
    record = found.to_dict()
    assert json.loads(json.dumps(record)) == record
    assert (record["source"], record["width"], record["height"]) == (IMAGE, 80, 60)
    assert [each["name"] for each in record["detections"]] == [each.name for each in found]
    assert np.allclose([each["box"] for each in record["detections"]], found.boxes, atol=0.005)


def test_encoded_bytes_and_open_files_are_images(model):
    data, wanted = Path(IMAGE).read_bytes(), model.detect(IMAGE)
    with Path(IMAGE).open("rb") as file:
        for image in data, bytearray(data), memoryview(data), BytesIO(data), file:
            found = model.detect(image)
            assert list(found) == list(wanted) and found.plot() == wanted.plot()
        with pytest.raises(DusknetError, match=r"0\.png: is empty, or has been read"):
            model.detect(file)
    with Path(IMAGE).open() as text, pytest.raises(DusknetError, match="open as text"):
        model.detect(text)
    with pytest.raises(DusknetError, match="not an image"):
        model.detect(b"no picture")


@pytest.mark.parametrize("classes", [["green"], "Green", [1], np.array([1]), 1, ["1"]])
def test_classes_are_chosen_by_name_or_number(model, classes):
    every = model.detect(IMAGE, 0.2)
    green = list(every[every.class_ids == 1])
    assert list(model.detect(IMAGE, 0.2, classes=classes)) == green != []


@pytest.mark.parametrize(
    ("classes", "cause"),
    [(["gren"], "did you mean green"), (["cat"], "it has red, green"), ([2], "from 0 to 1")],
)
def test_an_unknown_class_is_refused(model, classes, cause):
    with pytest.raises(DusknetError, match=cause):
        model.detect(IMAGE, classes=classes)


def test_agnostic_nms_leaves_no_overlap_between_classes(model):
    def find_largest_overlap(found):
        low, high = torch.from_numpy(found.boxes).split(2, 1)
        boxes = torch.cat([(low + high) / 2, high - low], 1)
        return iou(boxes[:, None], boxes[None]).triu(1).max()

    assert find_largest_overlap(model.detect(IMAGE, 0.2, 0.3)) > 0.9
    assert 0 < find_largest_overlap(model.detect(IMAGE, 0.2, 0.3, agnostic_nms=True)) <= 0.3


def test_a_class_that_is_left_out_suppresses_nothing(model):
    for name in model.names:
        alone = model.detect(IMAGE, 0.2, classes=name, agnostic_nms=True)
        assert list(alone) == list(model.detect(IMAGE, 0.2, classes=name))


def test_nothing_is_compiled_after_warming_up(model, classifier_project, device, monkeypatch):
    classifier = dusknet.load("c.cfg", device=device)
    model.warm_up()
    model.warm_up(batch_size=2)
    classifier.warm_up()
    monkeypatch.delattr(Plan, "walk")
    assert model.detect(IMAGE) and model.detect([IMAGE] * 2) and classifier.classify(IMAGE)


def test_size_replaces_the_cfgs(project):
    dusknet.load("net.cfg", "net.weights", size=(96, 64)).save("large.safetensors")
    edit(project / "net.cfg", "width=64\nheight=32", "width=96\nheight=64")
    wanted = list(dusknet.load("net.cfg", "net.weights").detect(IMAGE))
    assert list(dusknet.load("large.safetensors").detect(IMAGE)) == wanted
    assert list(dusknet.load("large.safetensors", size=32).detect(IMAGE)) != wanted


def test_an_unusable_size_is_refused(classifier_project):
    edit(classifier_project / "c.cfg", "[avgpool]", "[connected]\noutput=3")
    for size, cause in (0, "a width and a height"), (20, "depend on its input size"):
        with pytest.raises(DusknetError, match=cause):
            dusknet.load("c.cfg", size=size)
