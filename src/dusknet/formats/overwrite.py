"""The rule that decides whether a file may be replaced.

A command replaces only results that it can make again, such as pictures and JSON. It refuses to
replace a file that it has read, and any weights, cfg, .data or names file. Checkpoints and
`-save_labels` must replace such files, so they first back up the old file with `keep_copy`.
`dusknet train` rewrites the cfg and names only in a run's folder that it has created itself. The
Python API, unlike a command, may overwrite any file that is not read-only.
"""

import filecmp
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dusknet.errors import DusknetError, StrPath

_IRREPLACEABLE_SUFFIXES = (
    *(".weights", ".backup", ".packed", ".safetensors", ".state"),
    *(".cfg", ".data", ".names", ".tree"),
)
# Partial weights have names such as yolov4.conv.137, so only their header identifies them.
_WEIGHTS_HEADER = re.compile(rb"DUSKPACK|\0{4}[\1\2]\0{3}[\0-\5]\0{3}")
_inputs: set[tuple[int, ...]] | None = None
"""The ids of the files that the running CLI command has read, or None outside a command."""


@contextmanager
def protect_user_files() -> Iterator[None]:
    """Inside this block, refuse to overwrite input files, weights, cfg, .data and names files."""
    global _inputs
    outer, _inputs = _inputs, set()
    try:
        yield
    finally:
        _inputs = outer


def record_input(file: StrPath | int) -> os.stat_result:
    """Mark a file as an input, so that the command cannot overwrite it. Return its stat."""
    status = os.stat(file)  # noqa: PTH116  (Path takes no descriptor)
    if _inputs is not None:
        _inputs.add(_get_file_id(status))
    return status


def forget_input(file: StrPath) -> None:
    """Undo `record_input`, for a file that was opened but gave the command nothing."""
    if _inputs is not None:
        _inputs.discard(_get_file_id(Path(file).stat()))


def check_replaceable(path: StrPath, draft: Path | None = None) -> None:
    """Raise if `path` must not be overwritten by the new file `draft`."""
    # An existing weights or project file may be replaced only by an identical `draft`.
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on an overlong name)
        return
    if not os.access(path, os.W_OK):
        raise DusknetError("is read-only, so it is not replaced", path)
    if _inputs is None:
        return
    if _get_file_id(Path(path).stat()) in _inputs:
        raise DusknetError("is an input too, and would be lost; name another output", path)
    if _is_irreplaceable(Path(path)) and not (draft and filecmp.cmp(draft, path, shallow=False)):
        raise DusknetError("exists already, and would be lost; name another output", path)


def check_replaceable_by_json(path: StrPath) -> None:
    """Do `check_replaceable`, and refuse to replace a non-JSON file, such as train.txt."""
    check_replaceable(path)
    if Path(path).suffix.lower() != ".json" and _read_start(path)[:1] not in (b"", b"[", b"{"):
        raise DusknetError("is not JSON, and would be lost; name another output", path)


class DistinctPaths:
    """Gives each of a command's results a path of its own, so that none replaces another."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def take(self, wanted: Path) -> Path:
        """Return `wanted`, with a number added to its stem if that path was handed out before."""
        key = str(wanted).casefold()  # Windows and macOS ignore letter case.
        self._uses[key] += 1
        number = self._uses[key]
        return wanted if number == 1 else self.take(wanted.with_stem(f"{wanted.stem}_{number}"))


def _get_file_id(status: os.stat_result) -> tuple[int, ...]:
    """Identify a file by its inode. The mtime is included because inodes are reused."""
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _read_start(path: StrPath) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113
        return b""
    with Path(path).open("rb") as file:
        return file.read(12)


def _is_irreplaceable(path: Path) -> bool:
    start = _read_start(path)
    by_name = path.suffix.lower() in _IRREPLACEABLE_SUFFIXES
    return bool(start and (by_name or _WEIGHTS_HEADER.match(start)))
