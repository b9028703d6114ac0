"""Reading a data set from each kind of source."""

import json
import shutil
from pathlib import Path

import pytest
from support.projects import COLOURS

from dusknet.errors import DusknetError
from dusknet.project.dataset import read_dataset


def stems(images):
    return "".join(image.stem for image in images)


@pytest.fixture
def photos(project):
    """The project's images, as photos/train/images/0.png and photos/valid/labels/5.txt."""
    for number, split in enumerate(["train"] * 4 + ["valid"] * 2):
        for kind, suffix in ("images", "png"), ("labels", "txt"):
            Path("photos", split, kind).mkdir(parents=True, exist_ok=True)
            shutil.copy(f"images/{number}.{suffix}", f"photos/{split}/{kind}")
    return Path("photos")


@pytest.mark.parametrize("source", ["photos", "photos/data.yaml"])
@pytest.mark.parametrize(
    "keys",
    [
        "train: ../train/images\nval: ../valid/images",
        "path: /elsewhere\ntrain: [train/images]\nval: valid/images",
        "path: ../photos/train\ntrain: images\nval: ../held_out.txt",
    ],
)
def test_a_folder_and_its_yaml_file(photos, source, keys):
    (photos / "data.yaml").write_text(f"{keys}\nnames: [red, green]")
    (photos / "held_out.txt").write_text("./valid/images/4.png\n./valid/images/5.png")
    dataset = read_dataset(source)
    assert (dataset.task, dataset.names) == ("detector", ["red", "green"])
    assert (stems(dataset.train), stems(dataset.valid)) == ("0123", "45")
    assert [dataset.labels[image][0, 4] for image in dataset.valid] == [0, 1]


def test_a_list_in_the_folder_is_its_split(project):
    assert not read_dataset(".").valid
    Path("test_run_valid.txt").write_text("C:\\old\\images\\1.png\nimages/3.png\n")
    dataset = read_dataset(".")
    assert (stems(dataset.train), stems(dataset.valid)) == ("0245", "13")


def test_a_data_file_needs_no_training_list_to_be_scored(project):
    Path("obj.data").write_text("train=gone.txt\nvalid=list.txt\ndifficult=list.txt")
    dataset = read_dataset("obj.data", "detector", ["a", "b"], valid_only=True)
    assert (dataset.names, dataset.train, stems(dataset.valid)) == (["a", "b"], [], "012345")
    assert all(len(dataset.ignored[image]) == 1 for image in dataset.valid)


def test_cocos_crowds_are_kept_apart(project):
    for path in Path("images").glob("*.txt"):
        path.unlink()
    box = {"image_id": 1, "category_id": 7, "bbox": [0, 0, 40, 30]}
    document = {
        "images": [{"id": 1, "file_name": "2.png"}],
        "categories": [{"id": 7, "name": "fish"}],
        "annotations": [box, box | {"iscrowd": 1, "bbox": [0, 0, 80, 60]}],
    }
    Path("images/val.json").write_text(json.dumps(document))
    dataset = read_dataset("images", default_names=["a", "b"])
    (image,) = dataset.valid
    assert dataset.names == ["fish"] and not list(Path("images").glob("*.txt"))
    assert dataset.labels[image].tolist() == [[0.25, 0.25, 0.5, 0.5, 0]]
    assert dataset.ignored[image].tolist() == [[0.5, 0.5, 1, 1, 0]]


@pytest.mark.parametrize("source", ["classification", "c.data"])
def test_folders_of_classes(classifier_project, source):
    dataset = read_dataset(source)
    assert dataset.task == "classifier" and len(dataset.train) == 12
    assert all(dataset.names[n] == image.parent.name for image, n in dataset.classes.items())


def test_a_classifiers_names_may_differ_from_its_labels(classifier_project):
    Path("shown.names").write_text("rot\ngrün\nblau", encoding="utf-8")
    Path("c.data").write_text("valid=list.txt\nlabels=labels.txt\nnames=shown.names")
    assert read_dataset("c.data", valid_only=True).names == ["rot", "grün", "blau"]
    assert read_dataset("c.data", None, COLOURS, valid_only=True).names == list(COLOURS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone", "gone: does not exist"),
        ("list.txt", "is not a folder, a .data file or a YAML file"),
        ("classification", "holds no boxes"),
        ("data.yaml", "val: gone: no such file or folder"),
    ],
)
def test_a_bad_source_is_refused(classifier_project, source, message):
    Path("data.yaml").write_text("val: gone\nnames: [a]")
    with pytest.raises(DusknetError, match=message):
        read_dataset(source, "detector")
