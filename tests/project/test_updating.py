"""Running `new` or `train` again takes in new and corrected labels, and loses no edit."""

import os
import shutil
from pathlib import Path

import pytest
from support.label_formats import (
    NAMES,
    WRITERS,
    assert_same_boxes,
    make_photos,
    put,
    write_images,
    write_set,
)
from support.projects import edit

import dusknet
from dusknet import Network
from dusknet.project.dataset import read_dataset

PHOTOS, MORE = make_photos(), make_photos(4, 10, ["ant"])
SET, NEW = Path("set"), "new set -from net.cfg"
SAMPLE = Path(__file__).parents[1] / "formats/samples/set.v1.dusknet"
pytestmark = pytest.mark.usefixtures("project")


def read_as_darknet():
    """Read only what `detector train` would: the .data file, its lists and their label files."""
    shutil.rmtree("copy", ignore_errors=True)
    shutil.copytree("set", "copy", ignore=shutil.ignore_patterns("*.dusknet"))
    return read_dataset("copy/set.data")


def correct(photos):
    return [photos[0]._replace(boxes=[("dog", 1, 2, 30, 40)]), *photos[1:]]


@pytest.mark.parametrize("form", ["voc", "coco", "labelme", "csv", "oid"])
def test_new_labels_and_classes_are_taken_in(run, form):
    write_set(form, PHOTOS)
    assert run(NEW).code == 0
    valid = read_as_darknet().valid
    write_set(form, grown := correct(PHOTOS) + MORE, names=["ant", *NAMES])
    assert_same_boxes(read_dataset("set"), grown)
    assert_same_boxes(read_dataset("set/set.data"), grown[:10])
    assert run("new set").code == 0
    assert_same_boxes(dataset := read_as_darknet(), grown)
    assert dataset.names == [*NAMES, "ant"] and set(valid) <= set(dataset.valid)
    assert Network.from_cfg("set/set.cfg").layers[-1].options.classes == 4


def test_edits_of_the_project_are_kept(run):
    write_set("voc", PHOTOS)
    run(NEW)
    edit(SET / "set.cfg", "learning_rate=0.001", "learning_rate=0.5")
    edit(SET / "set.data", "backup = backup", "backup = elsewhere")
    edit(SET / "set.names", "eel", "moray")
    put(SET / "images/p0.txt", "1 0.5 0.5 0.5 0.5\n")
    removed, moved, *rest = (SET / "set_train.txt").read_text().split()[::-1]
    put(SET / "set_train.txt", "\n".join(rest))
    put(SET / "set_valid.txt", (SET / "set_valid.txt").read_text() + moved)
    write_set("voc", MORE)
    for _ in range(2):
        assert run(NEW).code == 0
        for dataset in read_as_darknet(), read_dataset("set"):
            images = {f"images/{each.name}": each for each in dataset.train + dataset.valid}
            assert dataset.names == ["cat", "dog", "moray", "ant"] and len(images) == 13
            assert removed not in images and images[moved] in dataset.valid
            assert dataset.labels[images["images/p0.png"]].tolist() == [[0.5, 0.5, 0.5, 0.5, 1]]
    assert "learning_rate=0.5" in (SET / "set.cfg").read_text()
    assert "elsewhere" in (SET / "set.data").read_text()


def test_an_edit_on_both_sides_is_refused(run):
    write_set("voc", PHOTOS)
    run(NEW)
    put(SET / "images/p0.txt", "1 0.5 0.5 0.5 0.5\n")
    WRITERS["voc"](SET, correct(PHOTOS), NAMES)
    assert "p0.txt: was edited, and its source set/Annotations/p0.xml has changed" in run(NEW).err
    assert (SET / "images/p0.txt").read_text() == "1 0.5 0.5 0.5 0.5\n"


def test_deleted_boxes_and_images_are_taken_out(run):
    write_set("coco", PHOTOS)
    run(NEW)
    (SET / "images/p9.png").unlink()
    WRITERS["coco"](SET, fewer := [PHOTOS[0]._replace(boxes=[]), *PHOTOS[1:9]], NAMES)
    assert run(NEW).code == 0
    assert_same_boxes(read_as_darknet(), fewer)


def test_a_new_export_replaces_the_old_one(run):
    write_set("coco", PHOTOS)
    run(NEW)
    (SET / "instances.json").unlink()
    WRITERS["cvat"](SET, correct(PHOTOS), NAMES[::-1])
    assert run(NEW).code == 0
    assert_same_boxes(read_as_darknet(), correct(PHOTOS))


@pytest.mark.parametrize("out", [None, "set/runs/first"])
def test_training_again_keeps_the_classes_and_ignores_its_own_outputs(run, out):
    write_set("voc", PHOTOS)
    first = dusknet.train("set", model="net.cfg", epochs=1, out=out, quiet=True)
    assert run(f"predict {first} set/images -out set/seen").code == 0
    write_set("voc", MORE)
    assert_same_boxes(dataset := read_dataset("set"), PHOTOS + MORE)
    assert not dataset.valid
    second = dusknet.train("set", model="net.cfg", epochs=1, out=out and f"{out}2", quiet=True)
    assert dusknet.load(second).names == [*NAMES, "ant"]


def test_saved_predictions_are_no_class(classifier_project, run):
    assert run("predict net.cfg net.weights images/0.png -out classification/seen").code == 0
    assert read_dataset("classification").names == ["blue", "green", "red"]


def test_a_manifest_of_version_1(run):
    write_images("set/images", PHOTOS[:2])
    shutil.copy(SAMPLE, SET / "set.dusknet")
    put(SET / "images/p0.txt", "1 0.5 0.5 0.5 0.5\n")
    WRITERS["voc"](SET, PHOTOS[:2], NAMES)
    dataset = read_dataset("set")
    assert dataset.names == ["eel", "dog", "cat"] and dataset.valid == [SET / "images/p0.png"]
    assert dataset.labels[SET / "images/p0.png"].tolist() == [[0.5, 0.5, 0.5, 0.5, 1]]
    edit(SET / "set.dusknet", '"version": 1', '"version": 2')
    assert "set.dusknet: is of version 2; upgrade dusknet" in run(NEW).err


def test_boxes_that_a_newer_export_has_deleted_are_taken_out():
    write_set("coco", PHOTOS)
    os.utime(SET / "instances.json", (0, 0))
    WRITERS["coco"](SET, fewer := [PHOTOS[0]._replace(boxes=[]), *PHOTOS[1:]], NAMES, "v2.json")
    assert_same_boxes(read_dataset("set"), fewer)


def test_a_file_for_another_class_does_not_replace_the_first(run):
    write_set("coco", PHOTOS)
    os.utime(SET / "instances.json", (0, 0))
    WRITERS["coco"](SET, [PHOTOS[0]._replace(boxes=[("ant", 1, 2, 30, 40)])], ["ant"], "ant.json")
    assert "instances.json: labels other classes in p0.png than set/ant.json" in run(NEW).err


@pytest.mark.parametrize(
    ("form", "names", "cause"),
    [
        ("darknet", "dog\ncat\neel\n", "was edited, and now differs from set/classes.txt"),
        ("voc", "cat\neel\n", "no longer has the class 'dog'"),
    ],
)
def test_an_edit_of_the_names_is_never_undone(run, form, names, cause):
    write_set(form, PHOTOS)
    run(NEW)
    put(SET / "set.names", names)
    assert f"set.names: {cause}" in run(NEW).err
    assert run(f"{NEW} -names set/set.names").code == run(NEW).code == 0
    assert (SET / "set.names").read_text() == names
