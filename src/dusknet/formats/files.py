"""Whole files in and out, with the operating system's errors put in plain words."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from dusknet.errors import DusknetError, StrPath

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
    target = Path(os.path.realpath(path))  # writes through a link
    try:
        if target.exists() and not target.is_file():  # /dev/null, say, must not be replaced
            with target.open("wb") as file:
                yield file
            return
        draft = target.with_name(f".{token_hex(8)}.part")
        try:
            with draft.open("xb") as file:
                yield file
                _commit(file)
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise DusknetError(f"cannot be written: {_reason(error)}", path) from error


def write_together(files: Mapping[Path, Writer]) -> None:
    """None takes its name until all are whole and on disk; then they do so in order.

    The drafts have fixed names, so the caller must be the only one to write these files.
    """
    try:
        try:
            for path, write in files.items():
                with draft_of(path).open("wb") as file:
                    write(file)
                    _commit(file)
        except OSError:
            for each in files:
                draft_of(each).unlink(missing_ok=True)
            raise
        for path in files:
            draft_of(path).replace(path.resolve())
    except OSError as error:
        raise DusknetError(f"cannot be written: {_reason(error)}", path) from error


def draft_of(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.part")


def append_lines(path: Path, lines: list[str]) -> None:
    """A line that a kill or a full disk has cut short is ended first, to spoil no other."""
    try:
        with path.open("a+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            cut_short = file.read(1) not in (b"", b"\n")
            file.write("\n".join([*[""] * cut_short, *lines, ""]).encode())
    except OSError as error:
        raise DusknetError(f"cannot be written: {_reason(error)}", path) from error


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
    for spelling in (written, forward, *_as_windows_1252(forward)):
        for path in (Path(spelling), beside.parent / spelling):
            if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
                return path
    return Path(forward)


def _as_windows_1252(written: str) -> Iterator[str]:
    """A file on disk may be named by the very bytes of a list that was not UTF-8."""
    with suppress(UnicodeError):
        yield os.fsdecode(written.encode("cp1252"))


def _read_whole(path: StrPath, most: int | None) -> bytes:
    """In half the system calls of `open`. Each is a turn at the GIL, which decoders queue for."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.fstat(descriptor).st_size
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
