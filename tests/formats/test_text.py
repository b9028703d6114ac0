import codecs

import pytest

from dusknet import DusknetError
from dusknet.formats.reading import read_lines, read_statements
from dusknet.formats.writing import write_atomically, write_text


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_any_encoding_and_line_ending(tmp_path, encoding, ending):
    (tmp_path / "a").write_bytes(ending.join([" café ", "", "b c\t"]).encode(encoding))
    assert read_lines(tmp_path / "a") == [(1, "café"), (3, "b c")]


def test_comments_need_a_space_before_them(tmp_path):
    (tmp_path / "a").write_text("# one\n;two\ntrain = c#/a;b.txt  # three")
    assert read_statements(tmp_path / "a") == [(3, "train = c#/a;b.txt")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "no such file"),
        (b"abc\0\0\1", "not a text file"),
        (codecs.BOM_UTF8 + b"\n<!DOCTYPE html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, data, cause):
    if data:
        (tmp_path / "a.cfg").write_bytes(data)
    with pytest.raises(DusknetError, match=f"a.cfg: .*{cause}"):
        read_lines(tmp_path / "a.cfg")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with pytest.raises(DusknetError, match="no space"), write_atomically(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_writing_follows_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
