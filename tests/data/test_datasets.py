from pathlib import Path

import pytest

from dusknet import DusknetError
from dusknet.data.datasets import ClassFinder, read_classified_images

LABELS = ["cat", "dog", "hot dog", "n1", "n12", "_0", "_5", "+"]


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("train/12_cat.png", "cat"),
        ("classification/dog/1.jpg", "dog"),
        ("classification\\dogs\\1.jpg", "dog"),
        ("cat_vs_dog/train/cat.1.jpg", "cat"),
        ("cat_project/dogs/images/1.jpg", "dog"),
        ("dog/catalog7.jpg", "dog"),
        ("dog/dog_chasing_cat.jpg", "dog"),
        ("food/hot dog 3.jpg", "hot dog"),
        ("n12/n12_7.JPEG", "n12"),
        ("digits/5_0.png", "_0"),
    ],
)
def test_whole_words_win(path, label):
    assert ClassFinder(LABELS).find(path) == (LABELS.index(label), None)


@pytest.mark.parametrize(
    ("path", "label", "problem"),
    [
        ("pets/mydog1.jpg", "dog", "has dog only inside a word"),
        ("signs/+1.jpg", "+", "has + only inside a word"),
        ("cat_and_dog.jpg", None, "names several classes: cat, dog"),
        ("my dogs/cat.jpg", None, "names several classes: cat, dog"),
        ("classification/bird.jpg", None, "names no class"),
        ("catalog/fish/1.jpg", None, "names no class"),
        ("birds/1.jpg", None, "names no class"),
    ],
)
def test_ambiguous_paths(path, label, problem):
    assert ClassFinder(LABELS).find(path) == (label and LABELS.index(label), problem)


@pytest.mark.parametrize(
    ("path", "labels", "label"),
    [
        ("no-mask/1.png", "mask no_mask", "no_mask"),
        ("No Mask/1.png", "mask nomask", "nomask"),
        ("faces/no-mask_1.png", "mask no_mask", "no_mask"),
        ("dog_app/Cat/1.png", "cat dog", "cat"),
        ("dog_app/photos/Cat_1.png", "cat dog", "cat"),
        ("0/cam1_0010.png", "0 1", "0"),
        ("0/cam1/0010.png", "0 1", "0"),
        ("dogs/cat.jpg", "cat dog", "dog"),
        ("a/B.png", "a A B", "a"),
        ("A/B.png", "a A B", "A"),
    ],
)
def test_a_folder_decides_however_it_is_spelled(path, labels, label):
    assert ClassFinder(labels.split()).find(path) == (labels.split().index(label), None)


@pytest.mark.parametrize(
    ("paths", "labels", "classes"),
    [
        ("dog/photos/cat.1.png dog/photos/dog.1.png", "cat dog", [0, 1]),
        ("dog/photos/cat.1.png dog/photos/cat.2.png", "cat dog", [0, 0]),
        ("train/0_bus.png train/1_truck.png train/2_train.png", "bus train truck", [0, 2, 1]),
        ("bus/train/1.png train/train/1.png truck/train/1.png", "bus train truck", [0, 1, 2]),
        ("masks/no_mask_1.png masks/mask_1.png", "mask no_mask", [1, 0]),
        ("0/cam1_0010.png 0/cam1_0011.png", "0 1", [0, 0]),
        ("dogs/1.png dogs/2.png dogs/cat.png dogs/dog.png", "cat dog", [1, 1, 1, 1]),
    ],
)
def test_a_folder_in_every_path_decides_only_as_a_last_resort(tmp_path, paths, labels, classes):
    for path in paths.split():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    (listing := tmp_path / "list.txt").write_text(paths.replace(" ", "\n"))
    assert read_classified_images(listing, labels.split()).classes.tolist() == classes


def test_warnings_name_their_line(classifier_project, caplog):
    data = read_classified_images(Path("list.txt"), ["green", "blue"])
    assert data.classes.tolist() == [0, 1] * 4
    assert "list.txt:4: classification/red/3.png names no class; skipped" in caplog.text
    with pytest.raises(DusknetError, match=r"list.txt:1: .*no other line names one class"):
        read_classified_images(Path("list.txt"), ["horse"])
