"""The user's split stands, and a split of dusknet's own is stable."""

import shutil
from pathlib import Path

import pytest
from support.label_formats import NAMES, WRITERS, make_photos, put, write_images, write_set

import dusknet
from dusknet.errors import DusknetError
from dusknet.project.dataset import read_dataset
from dusknet.project.split import hold_out

PHOTOS = make_photos()
PARTS = {"train": PHOTOS[:6], "val": PHOTOS[6:8], "test": PHOTOS[8:]}
SET = Path("set")
pytestmark = pytest.mark.usefixtures("project")


def read_split(source="set"):
    dataset = hold_out(read_dataset(source), source)
    return [{image.name for image in images} for images in (dataset.train, dataset.valid)]


def names_of(photos):
    return {photo.name for photo in photos}


def in_folders(parts):
    for split, photos in parts.items():
        write_set("voc", photos, SET / {"val": "Validation"}.get(split, split))


def in_lists(parts):
    write_set("darknet", PHOTOS)
    for split, photos in parts.items():
        put(SET / f"{split}.txt", "\n".join(f"C:\\old\\obj\\{each.name}" for each in photos))


def in_image_sets(parts):
    write_set("voc", PHOTOS)
    for split, photos in parts.items():
        put(SET / f"ImageSets/Main/{split}.txt", "\n".join(each.stem for each in photos))
        put(
            SET / f"ImageSets/Main/cat_{split}.txt", "\n".join(f"{each.stem} -1" for each in photos)
        )


def in_coco_files(parts):
    write_images("set/images", PHOTOS)
    for split, photos in {"all": PHOTOS, **parts}.items():
        WRITERS["coco"](SET, photos, NAMES, f"annotations/instances_{split}2017.json")


def in_a_yaml_file(parts):
    folders = dict(zip(parts, "abc", strict=False))
    for split, photos in parts.items():
        write_set("darknet", photos, SET / folders[split])
    keys = "".join(f"{split}: {folder}/images\n" for split, folder in folders.items())
    put(SET / "data.yaml", f"path: /content/set\n{keys}names: {NAMES}")


def below_a_folder_named_test(parts):
    for split, photos in parts.items():
        write_set("darknet", photos, SET / "blood_test" / split)


def in_files_for_a_folder_named_train(parts):
    write_images(SET / "train", PHOTOS)
    for split, photos in parts.items():
        WRITERS["coco"](SET, photos, NAMES, f"{split}.json")


def in_lists_with_classes(parts):
    write_set("voc", PHOTOS)
    for split, photos in parts.items():
        lines = (f"/home/training/val/set/images/{each.name} 1" for each in photos)
        put(SET / f"splits/{split}.txt", "\n".join(lines))


LAYOUTS = (
    *(in_folders, in_lists, in_image_sets, in_coco_files, in_a_yaml_file),
    *(below_a_folder_named_test, in_files_for_a_folder_named_train, in_lists_with_classes),
)


@pytest.mark.parametrize("write", LAYOUTS)
def test_the_users_split_stands_for_every_command(write, run):
    write(PARTS)
    wanted = [names_of(PARTS["train"]), names_of(PARTS["val"])]
    assert read_split() == wanted
    assert "Left out 2 test images" in run("new set -from net.cfg").err
    assert read_split() == read_split("set/set.data") == wanted


@pytest.mark.parametrize("write", LAYOUTS)
def test_test_images_do_not_stand_in_for_validation(write):
    write({"train": PHOTOS[:8], "test": PHOTOS[8:]})
    train, valid = read_split()
    assert valid and train | valid == names_of(PHOTOS[:8])
    assert dusknet.load("net.cfg", "net.weights", NAMES[:2]).evaluate("set").images == len(valid)


def test_test_images_do_not_stand_in_for_unlabelled_training_images():
    write_images("set/train", PHOTOS[:6])
    write_set("voc", PHOTOS[6:], "set/test")
    with pytest.raises(DusknetError, match="needs two labelled images"):
        read_split()
    assert len(read_dataset("set/test").train) == 4


def test_a_list_whose_images_are_mostly_missing_is_refused():
    in_lists(PARTS | {"train": make_photos(20)[2:] + make_photos(9, 30)})
    with pytest.raises(DusknetError, match=r"train\.txt:9: 19 of its 27 images do not exist"):
        read_split()


def test_adding_images_moves_none():
    write_set("voc", make_photos(40))
    train, valid = read_split()
    write_set("voc", make_photos(40, first=40))
    more_train, more_valid = read_split()
    assert train < more_train and valid < more_valid and 8 <= len(more_valid) <= 24


def test_copies_stay_on_one_side():
    photos = make_photos(20)
    copies = [each._replace(name=f"z{each.name}") for each in photos]
    write_set("coco", photos + copies)
    for photo in photos:
        shutil.copy(SET / "images" / photo.name, SET / f"images/z{photo.name}")
    for side in read_split():
        assert side == {prefix + name.lstrip("z") for name in side for prefix in ("", "z")}


def test_each_class_is_on_both_sides_if_it_can_be():
    pairs = [make_photos(2, 20 + 2 * n, [f"rare{n}"]) for n in range(5)]
    write_set("voc", [*PHOTOS, *(each for pair in pairs for each in pair)])
    write_set("voc", single := make_photos(1, 50, ["single"]))
    train, valid = read_split()
    assert all(len(names_of(pair) & valid) == 1 for pair in pairs) and names_of(single) < train


def test_a_folder_called_train_may_be_a_class():
    for number, name in enumerate(["bus", "train"]):
        write_images(SET / "train" / name, make_photos(3, 3 * number))
    write_images(SET / "test", make_photos(2, 6))
    dataset = read_dataset("set")
    assert (dataset.names, len(dataset.train), dataset.valid) == (["bus", "train"], 6, [])


@pytest.mark.parametrize(
    "folders",
    [
        ("TrainImages", "ValImages", "TestImages"),
        ("train", "dev", "tests"),
        ("train", "val", "eval"),
    ],
)
def test_other_names_of_split_folders(folders):
    for folder, photos in zip(folders, PARTS.values(), strict=True):
        write_set("voc", photos, SET / folder)
    assert read_split() == [names_of(PARTS["train"]), names_of(PARTS["val"])]


def test_the_originals_of_split_copies_are_not_trained_on():
    in_folders(PARTS)
    write_set("voc", PHOTOS + (more := make_photos(2, 10)), SET / "all")
    assert read_split() == [names_of(PARTS["train"] + more), names_of(PARTS["val"])]


def test_classes_that_hold_their_own_splits():
    for number, folder in enumerate(["cat/train", "cat/val", "dog/train", "dog/val"]):
        write_images(SET / folder, make_photos(2, 2 * number))
    dataset = read_dataset("set")
    assert (dataset.names, len(dataset.train), len(dataset.valid)) == (["cat", "dog"], 4, 4)


def test_a_folder_of_unlabelled_test_images_is_no_class():
    for number, folder in enumerate(["train/cat", "train/dog", "test/unknown"]):
        write_images(SET / folder, make_photos(2, 2 * number))
    assert read_dataset("set").names == ["cat", "dog"]
