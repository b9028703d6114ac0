"""The record of what `new` wrote. A later run uses it to find its own files, and edits to them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from zlib import crc32

from dusknet.errors import DusknetError
from dusknet.formats.reading import find_path, read_bytes, read_lines, unquote
from dusknet.project.class_names import make_placeholder_names, read_class_names

SUFFIX = ".dusknet"
_VERSION = 1


class ProjectPaths(NamedTuple):
    data: Path
    cfg: Path
    names: Path
    train: Path
    valid: Path
    start_weights: Path
    difficult_list: Path
    difficult_folder: Path
    links: Path
    """The folder for links to images whose own place for a label file is taken."""
    manifest: Path

    @classmethod
    def of(cls, folder: Path, name: str) -> Self:
        endings = [".data", ".cfg", ".names", "_train.txt", "_valid.txt", ".start.weights"]
        endings += ["_difficult.txt", "_difficult", "_converted", SUFFIX]
        return cls(*(folder / (name + ending) for ending in endings))


class ConvertedFile(NamedTuple):
    """A Darknet label file that was made from another label file."""

    path: Path
    checksum: int
    source: Path
    fingerprint: int
    """A checksum of the boxes that `source` had for the image."""

    def is_edited(self) -> bool:
        return crc32(read_bytes(self.path, any_content=True)) != self.checksum


@dataclass
class Manifest:
    paths: ProjectPaths
    template_checksum: int = 0
    cfg_checksum: int = 0
    names: list[str] = field(default_factory=list)
    names_are_chosen: bool = False
    renames: dict[str, str] = field(default_factory=dict)
    splits: dict[Path, str] = field(default_factory=dict)
    """The split that each image was given, before any edit of the lists."""
    labels: dict[Path, ConvertedFile] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, folder: Path) -> Self:
        """Read a manifest in, below or above `folder`. Its paths then start at `folder`."""
        home = os.path.relpath(path.parent, folder)

        def locate(written: str) -> Path:
            if not home.startswith(os.pardir):
                return path.parent / written
            return folder / os.path.relpath(path.parent / written, folder)

        try:
            fields = json.loads(read_bytes(path))
            if (version := fields.pop("version")) > _VERSION:
                raise DusknetError(f"is of version {version}; upgrade dusknet", path)
            fields["splits"] = {locate(image): split for image, split in fields["splits"].items()}
            fields["labels"] = {
                locate(image): ConvertedFile(locate(file), checksum, locate(source), fingerprint)
                for image, (file, checksum, source, fingerprint) in fields["labels"].items()
            }
            return cls(ProjectPaths.of(path.parent, path.stem), **fields)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DusknetError(
                "is damaged; delete it, and the project that it names", path
            ) from None

    def serialize(self) -> str:
        fields = {"version": _VERSION, **vars(self)}
        del fields["paths"]
        fields["splits"] = {self.shorten(image): split for image, split in self.splits.items()}
        fields["labels"] = {
            self.shorten(image): [self.shorten(path), checksum, self.shorten(source), fingerprint]
            for image, (path, checksum, source, fingerprint) in self.labels.items()
        }
        return json.dumps(fields) + "\n"

    def shorten(self, path: Path) -> str:
        """Return a path relative to the project's folder, as its lists have it."""
        return "/".join(path.parts[len(self.paths.data.parts) - 1 :])

    def read_names(self) -> tuple[list[str], dict[str, str]]:
        """Return the project's names as they are now, and the new name of each renamed class."""
        now = read_class_names(self.paths.names) if self.paths.names.exists() else self.names
        pairs = zip(self.names, now, strict=False)
        latest = {old: new for old, new in pairs if old not in now and new not in self.names}
        return now, {old: latest.get(new, new) for old, new in self.renames.items()} | latest

    def get_numbering(self) -> dict[int, str]:
        """Return the name behind each class number in the converted files, if they have names."""
        if self.names == make_placeholder_names(len(self.names)):
            return {}
        return dict(enumerate(self.names + self.read_names()[0][len(self.names) :]))

    def read_lists(self) -> dict[Path, str]:
        """Return the split of each image as the project's lists have it now."""
        folder, splits = self.paths.data.parent, {}
        links = {each.path.with_suffix(image.suffix): image for image, each in self.labels.items()}
        for split, path in ("train", self.paths.train), ("val", self.paths.valid):
            if not path.exists():
                return dict(self.splits)
            for line in read_lines(path):
                listed = folder / line.text
                if listed not in self.splits and listed not in links:  # The user wrote this line.
                    listed = folder / os.path.relpath(find_path(unquote(line.text), path), folder)
                splits[links.get(listed, listed)] = split
        return splits
