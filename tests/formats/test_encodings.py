"""Bytes that are not UTF-8 are refused in names and paths, and allowed in comments."""

from pathlib import Path

import pytest

from dusknet import DusknetError
from dusknet.formats.lists import read_names

GBK = "小狗".encode("gbk")


def append(path, data):
    Path(path).write_bytes(Path(path).read_bytes() + data)


@pytest.mark.parametrize(
    ("name", "encoding"), [("小狗", "gbk"), ("кот", "cp1251"), ("café", "cp1252")]
)
def test_a_name_in_a_legacy_encoding_is_refused(tmp_path, name, encoding):
    (tmp_path / "a.names").write_bytes(f"dog\n{name}\n".encode(encoding))
    with pytest.raises(DusknetError, match=r"a\.names:2: .*save the file as UTF-8"):
        read_names(tmp_path / "a.names", 2)


@pytest.mark.parametrize(
    ("file", "text", "line"), [("list.txt", GBK + b".png", 7), ("obj.data", b"backup=" + GBK, 5)]
)
def test_a_path_in_a_legacy_encoding_is_refused(project, run, file, text, line):
    append(file, text)
    result = run("detector map obj.data net.cfg net.weights")
    assert result.code == 1 and f"{file}:{line}: " in result.err and "as UTF-8" in result.err


def test_a_comment_may_hold_any_bytes(project, run):
    Path("obj.names").rename("café.names")
    Path("obj.data").write_bytes("valid=list.txt\nnames=café.names\n".encode())
    for file in "obj.data", "net.cfg", "images/0.txt":
        append(file, b"# " + GBK + b"\n")
    append("net.cfg", b"jitter=.1#" + GBK)
    result = run("detector map obj.data net.cfg net.weights")
    assert (result.code, result.err) == (0, "")
