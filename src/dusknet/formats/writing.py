"""Writing files atomically: a hidden temporary file (the draft) is written and then renamed."""

import filecmp
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from secrets import token_hex
from time import sleep
from typing import BinaryIO

from dusknet.errors import DusknetError, StrPath, describe_os_error
from dusknet.formats.overwrite import check_replaceable

Writer = Callable[[BinaryIO], object]
_RETRY_SECONDS = 0.05, 0.2, 1, 4


@contextmanager
def write_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only once it is complete and on disk."""
    with report_write_errors(path):
        # Write directly to a device or pipe, such as /dev/null, instead of replacing it.
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as file:
                yield file
            return
        with open_draft(path) as draft:
            with draft.open("wb") as file:
                yield file
                _flush_to_disk(file)
            publish(draft, path)


@contextmanager
def report_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DusknetError(f"cannot be written: {describe_os_error(error)}", path) from error


def write_together(files: Mapping[Path, Writer]) -> None:
    """Write every file under a temporary name. Once all are on disk, rename them in order.

    The temporary names are fixed, so nothing else may write these files at the same time. Existing
    files are replaced without any check, so back up a user's file with `keep_copy` first.
    """
    try:
        for path, write in files.items():
            with report_write_errors(path), get_draft_path(path).open("wb") as file:
                _copy_permissions(path, get_draft_path(path))
                write(file)
                _flush_to_disk(file)
    except DusknetError:
        for path in files:
            with suppress(OSError):
                get_draft_path(path).unlink()
        raise
    for path in files:
        with report_write_errors(path):
            _rename_draft(get_draft_path(path), path)


def get_draft_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.part")


def append_lines(path: Path, lines: list[str]) -> None:
    """Append lines to a file. If its last line was cut short, start on a new line."""
    with report_write_errors(path), path.open("a+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        if file.read(1) not in (b"", b"\n"):
            lines = ["", *lines]
        file.write("".join(f"{line}\n" for line in lines).encode())


def write_text(path: StrPath, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def make_folder(path: Path) -> None:
    """Create the folder if it is missing, and check that files can be written in it."""
    probe = path / f".{token_hex(8)}.part"
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        cause = f"cannot be used as a folder: {describe_os_error(error)}"
        raise DusknetError(cause, path) from error


@contextmanager
def open_draft(path: StrPath, suffix: str = ".part") -> Iterator[Path]:
    """Create an empty hidden file beside `path`. On exit, remove it unless it has been renamed."""
    draft = _resolve_links(path).with_name(f".{token_hex(8)}{suffix}")
    try:
        draft.touch(exist_ok=False)
        _copy_permissions(path, draft)
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def publish(draft: Path, path: StrPath) -> None:
    check_replaceable(path, draft)
    _rename_draft(draft, path)


def keep_copy(path: Path, name: Path) -> Path:
    """Back up `path` as `name`, numbered if a different file has that name. Return the copy."""
    for number in count(1):
        copy = name if number == 1 else name.with_stem(f"{name.stem}.{number}")
        if not copy.exists():
            with open_draft(path) as draft:
                shutil.copy2(path, draft)
                shutil.move(draft, copy)  # `path` may be a link to another file system.
            break
        if filecmp.cmp(path, copy, shallow=False):
            break
    return copy


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _rename_draft(draft: Path, path: StrPath) -> None:
    """Rename `draft` to `path`. Retry on Windows, where a virus scanner may lock either file."""
    for seconds in _RETRY_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            draft.replace(_resolve_links(path))
            return
        sleep(seconds)
    draft.replace(_resolve_links(path))


def _copy_permissions(path: StrPath, draft: Path) -> None:
    """Give an empty draft the owner and mode of `path`, so that private data stays private."""
    with suppress(OSError):  # `path` may be missing, or its file system may have no mode bits.
        status = Path(path).stat()
        draft.chmod(status.st_mode & 0o777 | 0o200)
        if hasattr(os, "chown"):
            os.chown(draft, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def _resolve_links(path: StrPath) -> Path:
    """Return a symbolic link's target, so that writing replaces the target and not the link."""
    return Path(os.path.realpath(path))
