import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from support.projects import edit

CHECK = "check obj.data net.cfg net.weights"


def test_a_valid_project_is_checked_without_importing_torch(project):
    Path("valid.txt").write_text("images/5.png")
    edit(project / "list.txt", "images/5.png", "")
    edit(project / "obj.data", "valid=list.txt", "valid=valid.txt")
    code = f"import sys, dusknet.cli.main as m; m.main({CHECK.split()})"
    code += "; print('torch' in sys.modules)"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [line.split() for line in lines[:4]] == [
        ["train", "valid"], ["images", "5", "1"], ["0", "red", "3", "0"], ["1", "green", "2", "1"],
    ]  # fmt: skip
    assert "median 22 x 13" in lines[5] and lines[8].split()[:3] == ["24", "x", "16"]
    assert lines[-2:] == ["Errors: 0. Warnings: 0.", "False"]
    assert Image.open("check_net.jpg").size == (4 * 402 + 2, 2 * 302 + 2)


def test_every_problem_at_once(project, run):
    edit(project / "net.cfg", "max_batches=6", "max_batchs=6")
    edit(project / "net.cfg", "10,10, 24,16", "1,1, 2,2")
    Path("net.weights").write_bytes(Path("net.weights").read_bytes()[:99])
    Path("obj.names").write_text("red")
    Path("images/1.txt").write_text("7 .5 .5 .1 .1\n" * 9)
    Path("images/2.png").write_bytes(Path("images/2.png").read_bytes()[:90])
    Path("images/4.txt").write_bytes(b"\x89PNG\0\0\0")
    shutil.copy("images/0.png", "copy.png")
    shutil.copy("images/0.txt", "copy.txt")
    Path("valid.txt").write_text("copy.png\ngone.png")
    edit(project / "obj.data", "valid=list.txt", "valid=valid.txt")
    result = run(CHECK)
    assert result.code == 1
    for problem in (
        "error: net.weights: has 99 bytes",
        "error: net.cfg:1: training needs max_batches",
        "error: images/4.txt: is not a text file",
        "error: obj.names: has 1 names",
        "warning: net.cfg:8: the option max_batchs",
        "images/1.txt:1: the class is 7",
        "9 unusable label lines in all",
        "images/2.png: cannot be decoded",
        "valid.txt:2: gone.png does not exist",
        "copy.png: is trained on too, as images/0.png",
        "100% of its boxes fit no anchor",
    ):
        assert problem in result.out
    assert "1.txt:9" not in result.out and "1.txt:9" in Path("check_net.txt").read_text()


def test_the_data_is_checked_even_if_the_cfg_is_wrong(project, run):
    edit(project / "net.cfg", "filters=14", "filters=255")
    Path("images/3.txt").unlink()
    result = run(CHECK)
    assert "must be 14" in result.out and "3.png: has no label file" in result.out
