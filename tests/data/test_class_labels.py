from pathlib import Path

import pytest

from dusknet import DusknetError
from dusknet.data.class_labels import ClassFinder, read_classified_images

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
    ("path", "label", "doubt"),
    [
        ("pets/mydog1.jpg", "dog", "has dog only inside a word"),
        ("signs/+/1.jpg", "+", "has + only inside a word"),
        ("cat_and_dog.jpg", None, "names several classes: cat, dog"),
        ("dog/cat.jpg", None, "names several classes: cat, dog"),
        ("dogs/cat.jpg", None, "names several classes: cat, dog"),
        ("classification/bird.jpg", None, "names no class"),
        ("catalog/Dog/1.jpg", None, "names no class"),
        ("birds/1.jpg", None, "names no class"),
    ],
)
def test_doubts(path, label, doubt):
    assert ClassFinder(LABELS).find(path) == (label and LABELS.index(label), doubt)


def test_doubts_name_their_line(classifier_project, caplog):
    data = read_classified_images(Path("list.txt"), ["green", "blue"])
    assert data.classes.tolist() == [0, 1] * 4
    assert "list.txt:4: classification/red/3.png names no class; skipped" in caplog.text
    with pytest.raises(DusknetError, match=r"list.txt:1: .*no other line names one class"):
        read_classified_images(Path("list.txt"), ["horse"])
