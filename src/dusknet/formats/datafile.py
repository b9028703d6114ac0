"""The .data file, which names a project's lists and folders."""

from dataclasses import dataclass
from pathlib import Path

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import Section
from dusknet.formats.options import Positive
from dusknet.formats.text import read_statements

_OTHER_TASKS = ("labels", "top", "test")
_DARKNET_DEFAULTS = {
    "train": "data/train.txt",
    "valid": "data/train.txt",
    "names": "data/names.list",
}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    classes: Positive | None = None
    train: str | None = None
    valid: str | None = None
    difficult: str | None = None
    names: str | None = None
    backup: str = "backup"
    results: str = "results"
    eval: str = "voc"
    saveweights: Positive | None = None
    savelast: Positive = 100


class DataFile:
    def __init__(self, path: StrPath) -> None:
        self.section = Section(Path(path))
        for line in read_statements(path):
            if line.text.startswith("["):
                cause = "this is a cfg, where a .data file was expected"
                raise DusknetError(cause, path, line.number)
            self.section.add(line)
        self.options = self.section.read(DataOptions)
        self.section.warn_of_unread(ignored=_OTHER_TASKS)

    def file(self, key: str) -> Path:
        """The existing file that `key` names."""
        written = getattr(self.options, key)
        path = self.section.file(written or _DARKNET_DEFAULTS[key])
        if not path.exists():
            missing = f"{key} = {written}: no such file" if written else f"has no `{key} =` line"
            raise self.section.error(missing, key)
        return path

    def folder(self, key: str) -> Path:
        """The folder to write to, which may not exist yet."""
        return Path(getattr(self.options, key).replace("\\", "/"))
