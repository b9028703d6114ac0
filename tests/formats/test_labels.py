from pathlib import Path

import pytest

from dusknet.formats.labels import find_label_path, read_labels
from dusknet.log import WarningCounter


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("a/x.y.JPG", "a/x.y.txt"),
        ("voc/JPEGImages/x.jpg", "voc/labels/x.txt"),
        ("images/set/images/val/x.png", "images/set/labels/val/x.txt"),
    ],
)
def test_label_path(tmp_path, image, label):
    (tmp_path / label).parent.mkdir(parents=True)
    (tmp_path / label).touch()
    assert find_label_path(tmp_path / image) == tmp_path / label


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 .5 .5 .2", "5 numbers"),
        ("0 0,5 0,5 0,2 0,2", "decimal points"),
        ("0 nan .5 .2 .2", "5 numbers"),
        ("2 .5 .5 .2 .2", "from 0 to 1"),
        ("0 120 80 30 30", "fractions"),
        ("0 .5 .5 0 .2", "no width"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_kept(project, caplog, line, cause):
    Path("a.txt").write_text(f"1.0 5e-1 .25 1 0.5\n{line}\n")
    assert read_labels(Path("a.txt"), 2, WarningCounter()).tolist() == [[0.5, 0.25, 1, 0.5, 1]]
    (message,) = caplog.messages
    assert message.startswith("a.txt:2: ") and cause in message


@pytest.mark.parametrize(
    "text",
    [
        "1 .25 .25 .75 .25 .5 .75",
        "1 .5 .25 .75 .5 .5 .75 .25 .5",
        "1 .5 .5 .5 .5 .4 .4 2 0 0 0",
        "1 .5 .5 .5 .5\n1 0.5 0.5 0.5 0.5",
    ],
)
def test_outlines_keypoints_and_repeats_give_one_box(project, text):
    Path("a.txt").write_text(text)
    assert read_labels(Path("a.txt"), 2, WarningCounter()).tolist() == [[0.5, 0.5, 0.5, 0.5, 1]]


def test_repeated_warnings_are_summarised(project, caplog):
    Path("a.txt").write_text("bad\n" * 40)
    with WarningCounter() as warnings:
        read_labels(Path("a.txt"), 2, warnings)
    assert len(caplog.messages) == 6 and caplog.messages[-1].startswith("40 unusable label lines")
