import re
import shutil
from pathlib import Path

import pytest
import torch
from support.projects import cfg_text, edit, network_from

import dusknet
from dusknet import Network
from dusknet.formats.weights import write_weights
from dusknet.model.loading import load_network
from dusknet.project.check.network import check_network
from dusknet.project.fine_tune import prepare_fine_tuning

NET = "[net] width=16 height=16 channels=3 batch=4 learning_rate=0.05 max_batches=9"
BODY = "[conv] filters=6 size=3 stride=4 pad=1 batch_normalize=1 activation=leaky"
ANCHORS = "anchors=3,4,9,7 num=2 classes=3"
OLD_NAMES = ["cat", "dog", "fox"]


def linear(filters):
    return f"[conv] filters={filters} activation=linear"


def branches(options=""):
    yolo = f"[yolo] anchors=3,4 classes=3 {options}"
    return [linear(4), "[route] layers=0", linear(4), "[route] layers=1,3", yolo]


DETECTORS = {
    "yolo": [linear(16), f"[yolo] {ANCHORS}"],
    "two heads": [
        *(linear(8), f"[yolo] {ANCHORS} mask=1", "[route] layers=0"),
        *(linear(8), f"[yolo] {ANCHORS} mask=0"),
    ],
    "new_coords": ["[conv] filters=16 activation=logistic", f"[yolo] {ANCHORS} new_coords=1"],
    "unused anchor": [linear(16), "[yolo] anchors=1,1,3,4,9,7 num=3 classes=3 mask=1,2"],
    "gaussian": [linear(24), f"[Gaussian_yolo] {ANCHORS}"],
    "region": [linear(16), f"[region] {ANCHORS}"],
    "detection": ["[connected] output=52 activation=linear", "[detection] side=2 num=2 classes=3"],
    "branches": branches(),
    "task-aligned": branches("assigner=task_aligned"),
}


def make_trained(folder, *sections):
    net = network_from(folder, cfg_text(NET, BODY, *sections)).eval()
    with torch.no_grad():
        for tensor in net.state_dict().values():
            tensor.add_(0.3 * torch.rand_like(tensor))
    return net


def adapt(folder, old, old_names, new_names):
    start = prepare_fine_tuning(old, old_names, new_names)
    (folder / "new.cfg").write_text(str(start.cfg))
    write_weights(folder / "new.weights", start.weights)
    return load_network(folder / "new.cfg", folder / "new.weights").eval(), start.carried


@pytest.mark.parametrize("kind", DETECTORS)
@pytest.mark.parametrize("names", [["owl", "Fox", "cat"], ["owl", "fox", "cat", "bee", "ant"]])
def test_shared_classes_are_detected_as_before(tmp_path, kind, names):
    old = make_trained(tmp_path, *DETECTORS[kind])
    new, carried = adapt(tmp_path, old, OLD_NAMES, names)
    x = torch.rand(2, 3, 16, 16)
    before, after = old.decode(old(x)), new.decode(new(x))
    torch.testing.assert_close(after[:2], before[:2])
    scores = after.class_probabilities
    torch.testing.assert_close(scores[..., 1:3], before.class_probabilities[..., [2, 0]])
    assert scores.shape[-1] == len(names) and scores[..., 0].max() < 0.02
    assert (carried, new.seen, new.find_unused_anchors()) == (2, 0, set())


def test_a_new_class_does_not_outscore_the_others_in_a_softmax(tmp_path):
    old = make_trained(tmp_path, linear(16), f"[region] {ANCHORS} softmax=1")
    new, _ = adapt(tmp_path, old, OLD_NAMES, ["owl", *OLD_NAMES])
    x = torch.rand(2, 3, 16, 16)
    before, after = (net.decode(net(x)).class_probabilities for net in (old, new))
    torch.testing.assert_close(after[..., 1:], before, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "last", ["[connected] output=3 activation=linear", f"{linear(3)} batch_normalize=1"]
)
def test_a_classifier_keeps_its_classes(tmp_path, last):
    old = make_trained(tmp_path, last, "[avgpool]", "[softmax]")
    new, carried = adapt(tmp_path, old, OLD_NAMES, ["fox", "owl", "cat", "dog"])
    x = torch.rand(2, 3, 16, 16)
    before, after = (net.layer_outputs(x)[-2] for net in (old, new))
    torch.testing.assert_close(after[:, [2, 3, 0]], before)
    assert carried == 3


@pytest.mark.parametrize(
    ("source", "old_names", "new_names", "note", "rows"),
    [
        ("cfg", "green red", "red green blue", "Carried over 2 of the 3", {5: 6, 6: 5}),
        ("model", "green red", "red green blue", "Carried over 2 of the 3", {5: 6, 6: 5}),
        ("cfg", None, "red green", "in the same order", {5: 5, 6: 6}),
        ("cfg", None, "red green blue", "every class starts afresh", {}),
    ],
)
def test_new_from_trained_weights(project, run, source, old_names, new_names, note, rows):
    edit(project / "net.cfg", "learning_rate=0.001", "learning_rate=0.02\nburn_in=4000")
    Path("new.names").write_text("\n".join(new_names.split()))
    template = "net.cfg -weights net.weights"
    if source == "model":
        dusknet.load("net.cfg", "net.weights", old_names.split()).save(template := "m.safetensors")
    elif old_names:
        Path("net.names").write_text("\n".join(old_names.split()))
    result = run(f"new images -from {template} -names new.names")
    assert note in result.out and "images.start.weights -map" in result.out
    old = load_network("net.cfg", "net.weights")
    new = load_network("images/images.cfg", "images/images.start.weights")
    assert torch.equal(new.layers[-1].anchors, old.layers[-1].anchors)
    assert (new.settings.learning_rate, new.settings.burn_in) == (0.0001, 100)
    for row in range(7):
        source_row = row if row < 5 else rows.get(row)
        expected = 0 if source_row is None else old.layers[3].weight[source_row]
        assert (new.layers[3].weight[row] == expected).all()


def test_weights_without_heads_get_fitted_anchors(project, run):
    run("partial net.cfg net.weights net.conv.3 3")
    result = run("new images -from net.cfg -weights net.conv.3")
    assert "Copied the first 3 layers" in result.out
    old = load_network("net.cfg", "net.weights")
    new = load_network("images/images.cfg", "images/images.start.weights")
    assert torch.equal(new.layers[2].weight, old.layers[2].weight)
    assert new.layers[-1].list_own_anchors()[0] == pytest.approx([0.35 * 64, 0.4 * 32], rel=1e-3)


def test_a_task_aligned_cfg_keeps_its_recipe(project, run):
    net = f"{NET} policy=poly burn_in=300"
    Path("modern.cfg").write_text(
        cfg_text(net, BODY, *branches("assigner=task_aligned anchors=99,99"))
    )
    assert run("new images -from modern.cfg -names obj.names").code == 0
    made = Network.from_cfg("images/images.cfg")
    s = made.settings
    assert (s.learning_rate, s.policy, s.burn_in, s.max_batches) == (0.05, "poly", 300, 1000)
    assert (made.shapes[1].channels, made.shapes[3].channels) == (4, 3)
    assert made.layers[-1].list_own_anchors() == [[99, 99]]
    facts = check_network("images/images.cfg")["facts"]
    assert facts.detects and not facts.anchors and not facts.unused_anchors


@pytest.mark.parametrize("in_front", [[], ["unicorn"]])
def test_yolo_fastest_keeps_its_accuracy(reference_data, tmp_path, monkeypatch, run, in_front):
    monkeypatch.chdir(tmp_path)
    data, model = reference_data / "data", "data/models/yolo-fastest-1.1"
    shutil.copyfile(reference_data / f"{model}.cfg", "old.cfg")
    shutil.copyfile(data / "coco/coco.names", "old.names")
    Path("coco").mkdir()
    Path("coco/classes.txt").write_text("\n".join([*in_front, Path("old.names").read_text()]))
    for image in (data / "coco/images").glob("*.jpg"):
        shutil.copyfile(image, f"coco/{image.name}")
        lines = map(str.split, image.with_suffix(".txt").read_text().splitlines())
        shifted = (f"{int(first) + len(in_front)} {' '.join(box)}\n" for first, *box in lines)
        Path(f"coco/{image.stem}.txt").write_text("".join(shifted))
    result = run("new coco -from old.cfg -weights", str(reference_data / f"{model}.weights"))
    assert "Carried over 80 of" in result.out
    Path("coco/coco_valid.txt").write_text("\n".join(map(str, Path("coco").glob("*.jpg"))))
    result = run("detector map coco/coco.data coco/coco.cfg coco/coco.start.weights")
    assert float(re.search(r"mAP@0\.50\) = ([\d.]+)", result.out)[1]) >= 0.195
