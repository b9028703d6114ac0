"""The .data file, which names a project's lists and folders."""

from dataclasses import dataclass
from pathlib import Path

from dusknet import limits
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import Section
from dusknet.formats.options import Positive
from dusknet.formats.reading import read_statements

_DARKNET_DEFAULTS = {
    "train": "data/train.txt",
    "valid": "data/train.txt",
    "test": "data/test.list",
    "names": "data/names.list",
    "labels": "data/labels.list",
}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    classes: Positive | None = None
    train: str | None = None
    valid: str | None = None
    difficult: str | None = None
    test: str | None = None
    names: str | None = None
    labels: str | None = None
    """A classifier's file of class names. An image's class is the name found in its path."""
    top: Positive | None = None
    backup: str = "backup"
    results: str = "results"
    eval: str = "voc"
    saveweights: Positive | None = None
    savelast: Positive = 100


class DataFile:
    def __init__(self, path: StrPath) -> None:
        self.section = Section(Path(path))
        for line in read_statements(path, limits.CFG_BYTES):
            if line.text.startswith("["):
                cause = "this is a cfg, where a .data file was expected"
                raise DusknetError(cause, path, line.number)
            self.section.add(line)
        self.options = self.section.read(DataOptions)
        self.section.warn_of_unread()

    def find_file(self, key: str, fallback: str | None = None) -> Path:
        """Return the path in the option `key`, or in the option `fallback` if `key` is unset."""
        if fallback and not getattr(self.options, key) and getattr(self.options, fallback):
            key = fallback
        written = getattr(self.options, key)
        path = self.section.find_file(written or _DARKNET_DEFAULTS[key])
        if not path.exists():
            missing = f"{key} = {written}: no such file" if written else f"has no `{key} =` line"
            raise self.section.make_error(missing, key)
        return path

    def find_valid_list(self) -> Path:
        if self.options.train and not self.options.valid:
            self.section.warn("has no `valid =` line, so the training images are scored", "valid")
        return self.find_file("valid", "train")

    def get_folder(self, key: str) -> Path:
        """Return the output folder that `key` names, which may not exist yet."""
        return Path(getattr(self.options, key).replace("\\", "/"))
