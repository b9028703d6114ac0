"""Reading and writing whole files. The operating system's errors become DusknetErrors."""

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


def read_bytes(path: StrPath, any_content: bool = False, max_bytes: int | None = None) -> bytes:
    """Read a file or pipe. Unless `any_content`, refuse a web page or a Git LFS pointer."""
    try:
        data = _read_whole(path, max_bytes)
    except (OSError, ValueError) as error:
        raise DusknetError(f"cannot be read: {describe_os_error(error)}", path) from error
    start = b"" if any_content else data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html")):
        raise DusknetError("is an HTML web page; download the raw file instead", path)
    if start.startswith(b"version https://git-lfs"):
        raise DusknetError("is a Git LFS pointer; fetch the real file with `git lfs pull`", path)
    return data


@contextmanager
def write_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Open a draft that replaces `path` only once the draft is complete and on disk."""
    with report_write_errors(path):
        if Path(path).exists() and not Path(path).is_file():  # /dev/null must not be replaced.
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
    """Turn the operating system's errors into a DusknetError that names `path`."""
    try:
        yield
    except OSError as error:
        raise DusknetError(f"cannot be written: {describe_os_error(error)}", path) from error


def write_together(files: Mapping[Path, Writer]) -> None:
    """Write a draft of every file, and once all are on disk, rename them in order.

    The drafts have fixed names, so the caller must be the only one to write these files. It must
    also have saved, with `keep_copy`, any of them that it did not write itself.
    """
    try:
        for path, write in files.items():
            with report_write_errors(path), get_draft_path(path).open("wb") as file:
                copy_permissions(path, get_draft_path(path))
                write(file)
                _flush_to_disk(file)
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
    """Append lines, first ending any last line that a kill or a full disk left unfinished."""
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


def find_path(written: str, beside: Path) -> Path:
    """Resolve a path that is written in the file `beside`.

    As in Darknet, the working directory comes first. Then the folder of `beside` is tried, and then
    both again with backslashes as separators. A missing file is left for its reader to report.
    """
    forward = written.replace("\\", "/")
    for spelling in written, forward:
        for path in (Path(spelling), beside.parent / spelling):
            if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
                return path
    return Path(forward)


def _read_whole(path: StrPath, max_bytes: int | None) -> bytes:
    """Read in fewer system calls than `Path.read_bytes`, since each one contends for the GIL."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = record_input(descriptor).st_size
        if max_bytes is not None and size > max_bytes:
            raise ValueError(f"it has {size} bytes, and the limit for such a file is {max_bytes}")
        data = os.read(descriptor, size)
        if 0 < size == len(data):
            return data
        with open(descriptor, "rb", closefd=False) as rest:  # A pipe or a short read has more.
            return data + rest.read()
    finally:
        os.close(descriptor)


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def describe_os_error(error: Exception) -> str:
    """Return the operating system's message without its error number and path."""
    return str(getattr(error, "strerror", None) or error).lower()
