"""The commands that `new` suggests can be pasted into the platform's shell."""

import sys
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from dusknet.cli import create


@pytest.mark.parametrize(
    ("platform", "path", "printed"),
    [
        ("win32", PureWindowsPath("C:/photos/net.cfg"), r"C:\photos\net.cfg"),
        ("win32", PureWindowsPath("my photos/net.cfg"), r'"my photos\net.cfg"'),
        ("win32", PureWindowsPath("cats&dogs/net.cfg"), r'"cats&dogs\net.cfg"'),
        ("linux", PurePosixPath("my photos/net.cfg"), "'my photos/net.cfg'"),
    ],
)
def test_paths_are_quoted_for_the_platforms_shell(monkeypatch, capsys, platform, path, printed):
    created = SimpleNamespace(files=[path], task="detector", notes=[])
    with monkeypatch.context() as patch:
        patch.setattr(create, "create_project", lambda *_: created)
        patch.setattr(sys, "platform", platform)
        create.new("photos")
    assert f"  dusknet check {printed}\n" in capsys.readouterr().out
