"""Turning what a user names as a source into a list of photos, videos, cameras and streams."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dusknet.errors import DusknetError, StrPath, add_location, describe_os_error
from dusknet.formats.lists import is_image_name, list_files, read_entries
from dusknet.formats.video import hide_password, is_url, is_video
from dusknet.formats.writing import write_text
from dusknet.log import log

_OUTPUT_MARKER = ".dusknet-predictions"
_WILDCARD, _DIGITS = re.compile(r"[*?[]"), re.compile(r"\d+")
_LONGEST_NUMBER = 20


class Source(NamedTuple):
    location: str | int
    """A file's path, a URL, or a camera's number."""
    name: str
    """What results and messages call the source. It holds no password."""
    relative: str = ""
    """A file's path below the folder, pattern or list that led to it. Outputs are named by it."""
    is_video: bool = False
    error: DusknetError | None = None
    """Why the source cannot be read, if that is known already."""

    @property
    def is_file(self) -> bool:
        return bool(self.relative)


def find_sources(given: StrPath | int, outputs: Collection[Path] = ()) -> list[Source]:
    """Return the sources that a file, folder, glob, list file, URL or camera's number stands for.

    Folders and globs leave out the `outputs` folders, and those that earlier runs have marked.
    """
    text = str(given) if isinstance(given, int) else os.fspath(given)
    exists = os.path.lexists(text)
    if isinstance(given, int) or (isinstance(given, str) and text.isdecimal() and not exists):
        return [Source(int(text), f"camera {text}", is_video=True)]
    if is_url(text) or text.startswith("/dev/video"):
        return [Source(text, hide_password(text), is_video=True)]
    try:
        if os.path.isdir(text):  # noqa: PTH112  (Path.is_dir raises on an overlong name.)
            files = _keep_media(list_files(Path(text)), text, outputs)
            return _describe_all(files, text, DusknetError("holds no images or videos", text))
        if not exists and _WILDCARD.search(text):
            return _expand_glob(text, outputs)
        if text.lower().endswith(".txt"):
            return _read_list(Path(text))
    except DusknetError as error:
        return [Source(text, text, error=error)]
    return [_describe(text, Path(text).name or text or ".")]


def mark_as_output(folder: Path) -> None:
    """Make later searches of the folders around this one leave it out."""
    note = "`dusknet predict` wrote this folder, and reads it only if it is named as a source.\n"
    write_text(folder / _OUTPUT_MARKER, note)


def is_free_for_output(folder: Path) -> bool:
    """Whether a folder is new, empty or marked as output, and so is not one of the user's own."""
    try:
        names = os.listdir(folder) if folder.exists() else []  # noqa: PTH208
    except OSError as error:
        cause = f"cannot be used as a folder: {describe_os_error(error)}"
        raise DusknetError(cause, folder) from error
    return _OUTPUT_MARKER in names or not names


def _expand_glob(pattern: str, outputs: Collection[Path]) -> list[Source]:
    root = str(Path(*takewhile(lambda part: not _WILDCARD.search(part), Path(pattern).parts)))
    files: set[Path] = set()
    for match in map(Path, glob.iglob(pattern, recursive=True)):  # noqa: PTH207
        files.update(list_files(match) if match.is_dir() else [match])
    empty = DusknetError("matches no images or videos", pattern)
    return _describe_all(_keep_media(files, root, outputs), root, empty)


def _read_list(path: Path) -> list[Source]:
    files = []
    for line, written, file in read_entries(path):
        if is_url(written):
            cause = "is a URL, and a list holds only files; name it as a source of its own"
            raise DusknetError(cause, path, line)
        if _is_media(written) or not (file.suffix or file.is_dir()):
            files.append(str(file))
        else:
            log.warning(add_location(f"{written} is no image or video; skipped", path, line))
    if not files:
        raise DusknetError("lists no images or videos", path)
    absolute = [*map(os.path.abspath, files)]
    # `commonpath` would raise for files on two drives.
    root = os.path.commonprefix(absolute).rpartition(os.sep)[0]  # noqa: RUF071
    relative = (each[len(root) :].lstrip(os.sep).replace(":", "") for each in absolute)
    return [*map(_describe, files, relative)]


def _keep_media(files: Iterable[Path], root: str, outputs: Collection[Path]) -> list[str]:
    """Return the images and videos below `root` that are not output, with 9.jpg before 10.jpg."""
    top, real_outputs = str(Path(root)), {*map(os.path.realpath, outputs)}

    @cache
    def is_output(folder: str) -> bool:
        if len(folder) <= len(top) and (folder in (top, "") or top != "."):
            return False
        if is_output(os.path.dirname(folder)):  # noqa: PTH120
            return True
        found = Path(folder, _OUTPUT_MARKER).exists() or os.path.realpath(folder) in real_outputs
        if found:
            log.info(add_location("holds predictions, and is left out; name it to read it", folder))
        return found

    # These are strings because a Path's methods are slow, and a folder may hold a million photos.
    media = filter(_is_media, map(str, files))
    kept = [each for each in media if not is_output(each.rpartition(os.sep)[0])]
    return sorted(kept, key=lambda name: _DIGITS.sub(_pad_number, name).split(os.sep))  # noqa: PTH206


def _describe_all(files: list[str], root: str, if_empty: DusknetError) -> list[Source]:
    if not files:
        raise if_empty
    start = len(str(Path(root, "x"))) - 1
    # A pattern such as */../a.jpg must not lead an output out of its folder.
    return [_describe(file, file[start:].replace(f"..{os.sep}", "")) for file in files]


def _describe(path: str, relative: str) -> Source:
    is_photo = is_image_name(path) and not path.lower().endswith(".gif")
    return Source(path, path, relative, not is_photo and is_video(path))


def _is_media(path: str) -> bool:
    return is_image_name(path) or is_video(path)


def _pad_number(number: re.Match[str]) -> str:
    return number[0].zfill(_LONGEST_NUMBER)
