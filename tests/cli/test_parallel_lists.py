"""A missing image must not shift the lines that are parallel to its list."""

from pathlib import Path

import pytest

from dusknet import Network


@pytest.mark.parametrize("command", ["label", "test"])
def test_a_classifier_prints_a_line_for_every_entry(classifier_project, run, command):
    Network.from_cfg("c.cfg").save_weights("c.weights")
    before = run(f"classifier {command} c.data c.cfg c.weights").out.splitlines()
    paths = Path("list.txt").read_text().split()
    for lost in 0, 5, 11:
        Path(paths[lost]).unlink()
    Path(paths[6]).write_text("damaged")
    after = run(f"classifier {command} c.data c.cfg c.weights").out.splitlines()
    assert len(after) == len(paths)
    for number, (path, old, new) in enumerate(zip(paths, before, after, strict=True)):
        if number in (0, 5, 6, 11):
            assert new == (path if command == "test" else "")
        else:
            assert new.split("\t")[0] == old.split("\t")[0]
            assert new.count("\t") == old.count("\t")


def test_the_difficult_list_stays_parallel_to_valid(project, run):
    """Only image 3 has difficult boxes, and they excuse some of its detections."""
    grid = [(x / 16, y / 8) for x in range(1, 16, 2) for y in range(1, 8, 2)]
    Path("hard").mkdir()
    for number in range(6):
        boxes = [f"{class_id} {x} {y} 0.375 0.5\n" for x, y in grid for class_id in (0, 1)]
        Path(f"hard/{number}.txt").write_text("".join(boxes) if number == 3 else "")
    data = Path("obj.data").read_text()
    command = "detector map obj.data net.cfg net.weights -thresh 0.01"

    def score(numbers):
        Path("list.txt").write_text("".join(f"images/{n}.png\n" for n in numbers))
        Path("hard/list.txt").write_text("".join(f"{n}.png\n" for n in numbers))
        result = run(command)
        assert result.code == 0, result.err
        return [line for line in result.out.splitlines() if "FP" in line]

    Path("images/1.png").unlink()
    without_excuses = score(range(6))
    Path("obj.data").write_text(f"{data}difficult=hard/list.txt\n")
    assert score(range(6)) == score([0, 2, 3, 4, 5]) != without_excuses
