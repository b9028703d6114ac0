"""Whole files in and out, with the operating system's errors put in plain words."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.overwrite import (
    copy_permissions,
    open_draft,
    publish,
    record_input,
    rename_draft,
)

Writer = Callable[[BinaryIO], object]


def read_bytes(path: StrPath, any_content: bool = False, most: int | None = None) -> bytes:
    """The file's contents, unless they are what a failed download leaves in its place."""
    try:
        data = _read_whole(path, most)
    except (OSError, ValueError) as error:
        raise DusknetError(f"cannot be read: {_reason(error)}", path) from error
    start = b"" if any_content else data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html")):
        raise DusknetError("is an HTML web page; download the raw file instead", path)
    if start.startswith(b"version https://git-lfs"):
        raise DusknetError("is a Git LFS pointer; fetch the real file with `git lfs pull`", path)
    return data


@contextmanager
def write_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    with report_write_errors(path):
        if Path(path).exists() and not Path(path).is_file():  # /dev/null must not be replaced.
            with Path(path).open("wb") as file:
                yield file
            return
        with open_draft(path) as draft:
            with draft.open("wb") as file:
                yield file
                _commit(file)
            publish(draft, path)


@contextmanager
def report_write_errors(path: StrPath) -> Iterator[None]:
    """Turn the operating system's errors into a DusknetError that names `path`."""
    try:
        yield
    except OSError as error:
        raise DusknetError(f"cannot be written: {_reason(error)}", path) from error


def write_together(files: Mapping[Path, Writer]) -> None:
    """None takes its name until all are whole and on disk; then they do so in order.

    The drafts have fixed names, so the caller must be the only one to write these files. It must
    also have saved, with `keep_copy`, any of them that it did not write itself.
    """
    try:
        for path, write in files.items():
            with report_write_errors(path), get_draft_path(path).open("wb") as file:
                copy_permissions(path, get_draft_path(path))
                write(file)
                _commit(file)
    except DusknetError:
        for path in files:
            with suppress(OSError):
                get_draft_path(path).unlink()
        raise
    for path in files:
        with report_write_errors(path):
            rename_draft(get_draft_path(path), path)


def get_draft_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.part")


def append_lines(path: Path, lines: list[str]) -> None:
    """A line that a kill or a full disk has cut short is ended first, to spoil no other."""
    with report_write_errors(path), path.open("a+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        cut_short = file.read(1) not in (b"", b"\n")
        file.write("\n".join([*[""] * cut_short, *lines, ""]).encode())


def write_text(path: StrPath, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def make_folder(path: Path) -> None:
    """Create the folder if need be, and prove that it takes files."""
    probe = path / f".{token_hex(8)}.part"
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise DusknetError(f"cannot be used as a folder: {_reason(error)}", path) from error


def find_path(written: str, beside: Path) -> Path:
    """The file that a path in the file `beside` means.

    Darknet looks in the working directory. Failing that, this looks next to `beside`, and reads
    backslashes as Windows' separators. A path found nowhere is returned for its reader to refuse.
    """
    forward = written.replace("\\", "/")
    for spelling in written, forward:
        for path in (Path(spelling), beside.parent / spelling):
            if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
                return path
    return Path(forward)


def _read_whole(path: StrPath, most: int | None) -> bytes:
    """In half the system calls of `open`. Each is a turn at the GIL, which decoders queue for."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = record_input(descriptor).st_size
        if most is not None and size > most:
            raise ValueError(f"it has {size} bytes, and the limit for such a file is {most}")
        data = os.read(descriptor, size)
        if 0 < size == len(data):
            return data
        with open(descriptor, "rb", closefd=False) as rest:  # a pipe, or a short read
            return data + rest.read()
    finally:
        os.close(descriptor)


def _commit(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
