"""Turning what a user names as a source into a list of photos, videos, cameras and streams."""

# Paths are strings here, because pathlib is slow and a folder may hold a million photos.
# ruff: noqa: PTH112, PTH120, PTH122, PTH206, PTH207, PTH208

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import takewhile
from os.path import dirname, realpath, splitext
from pathlib import Path
from typing import NamedTuple

from dusknet.errors import DusknetError, StrPath, add_location, describe_os_error
from dusknet.formats.lists import is_image_name, list_files, read_entries
from dusknet.formats.video import hide_password, is_url, is_video
from dusknet.formats.writing import write_text
from dusknet.log import log

_OUTPUT_MARKER = ".dusknet-predictions"
LABEL_SUFFIXES = ".txt", ".xml", ".json"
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


def find_sources(named: Sequence[StrPath | int], outputs: Collection[Path] = ()) -> list[Source]:
    """Return the sources that files, folders, globs, lists, URLs and cameras' numbers stand for.

    Folders and globs leave out the `outputs` folders, and those that earlier runs have marked.
    """
    real_outputs = {*map(realpath, outputs)}
    # A shell expands photos/* to the label files too, and to the folder that the last run wrote.
    photos = {splitext(str(each))[0] for each in named if is_image_name(str(each))}
    labels = {stem + suffix for stem in photos for suffix in LABEL_SUFFIXES}
    found = [x for each in named if str(each) not in labels for x in _expand(each, real_outputs)]
    for folder in outputs:
        if (folder / _OUTPUT_MARKER).exists():
            found = _leave_out(folder, found)
    return found


def find_photos(named: StrPath) -> list[Path]:
    """Return the photos of one file, folder, glob or list. Raise if it has none."""
    sources = find_sources([named])
    if error := next((each.error for each in sources if each.error), None):
        raise error
    if all(each.is_video for each in sources):
        raise DusknetError("is a video; give a folder of its frames", sources[0].name)
    if [each.name for each in sources] == [str(named)] and not Path(named).exists():
        raise DusknetError("does not exist", named)
    return [Path(each.name) for each in sources if not each.is_video]


def mark_as_output(folder: Path) -> None:
    """Make later searches of the folders around this one leave it out."""
    note = "`dusknet predict` wrote this folder, and reads it only if it is named as a source.\n"
    write_text(folder / _OUTPUT_MARKER, note)


def is_free_for_output(folder: Path) -> bool:
    """Whether a folder is new, empty or marked as output, and so is not one of the user's own."""
    try:
        names = os.listdir(folder) if folder.exists() else []
    except OSError as error:
        cause = f"cannot be used as a folder: {describe_os_error(error)}"
        raise DusknetError(cause, folder) from error
    return _OUTPUT_MARKER in names or not names


def _expand(given: StrPath | int, outputs: set[str]) -> list[Source]:
    text = str(given) if isinstance(given, int) else os.fspath(given)
    exists = os.path.lexists(text)
    if isinstance(given, int) or (isinstance(given, str) and text.isdecimal() and not exists):
        return [Source(int(text), f"camera {text}", is_video=True)]
    if is_url(text) or text.startswith("/dev/video"):
        return [Source(text, hide_password(text), is_video=True)]
    try:
        if os.path.isdir(text):
            empty = DusknetError("holds no images or videos", text)
            return _select_media(list_files(Path(text)), text, outputs, empty)
        if not exists and _WILDCARD.search(text):
            return _expand_glob(text, outputs)
        if text.lower().endswith(".txt"):
            return _read_list(Path(text))
    except DusknetError as error:
        return [Source(text, text, error=error)]
    return [_describe(text, Path(text).name or ".")]


def _leave_out(output: Path, sources: list[Source]) -> list[Source]:
    """Drop the files in an output folder, unless they are all that there is to read."""
    is_inside = cache(lambda folder: Path(realpath(folder)).is_relative_to(realpath(output)))
    others = [each for each in sources if not (each.is_file and is_inside(dirname(each.name)))]
    if 0 < len(others) < len(sources):
        log.info(add_location("is this run's output, so its files are not read", output))
    return others or sources


def _expand_glob(pattern: str, outputs: set[str]) -> list[Source]:
    root = str(Path(*takewhile(lambda part: not _WILDCARD.search(part), Path(pattern).parts)))
    files: set[Path] = set()
    for match in map(Path, glob.iglob(pattern, recursive=True)):
        files.update(list_files(match) if match.is_dir() else [match])
    empty = DusknetError("matches no images or videos", pattern)
    return _select_media(files, root, outputs, empty)


def _read_list(path: Path) -> list[Source]:
    files, others = [], []
    for line, written, file in read_entries(path):
        if is_url(written):
            cause = "is a URL, and a list holds only files; name it as a source of its own"
            raise DusknetError(cause, path, line)
        if _is_media(written) or not (file.suffix or file.is_dir()):
            files.append(str(file))
        else:
            others.append(line)
    if not files:
        raise DusknetError("lists no images or videos", path)
    if others:
        cause = f"this line names no image or video; {len(others)} such lines in all are skipped"
        log.warning(add_location(cause, path, others[0]))
    absolute = [*map(os.path.abspath, files)]
    # `commonpath` would raise for files on two drives.
    root = os.path.commonprefix(absolute).rpartition(os.sep)[0]  # noqa: RUF071
    relative = (each[len(root) :].lstrip(os.sep).replace(":", "") for each in absolute)
    return [*map(_describe, files, relative)]


def _select_media(
    files: Iterable[Path], root: str, outputs: set[str], if_none: DusknetError
) -> list[Source]:
    """Return the images and videos below `root` that are not output, with 9.jpg before 10.jpg."""
    prefix = str(Path(root, "x")).removesuffix("x")

    @cache
    def is_output(inner: str) -> bool:
        if not inner:
            return False
        if is_output(dirname(inner)):
            return True
        folder = prefix + inner
        if found := Path(folder, _OUTPUT_MARKER).exists() or realpath(folder) in outputs:
            log.info(add_location("holds predictions, and is left out; name it to read it", folder))
        return found

    media = (each.removeprefix(prefix) for each in map(str, files) if _is_media(each))
    kept = [each for each in media if not is_output(dirname(each))]
    if not kept:
        raise if_none
    kept.sort(key=lambda name: _DIGITS.sub(_pad_number, name).split(os.sep))
    # A pattern such as */../a.jpg must not lead an output out of its folder.
    return [_describe(prefix + each, each.replace(f"..{os.sep}", "")) for each in kept]


def _describe(path: str, relative: str) -> Source:
    is_photo = is_image_name(path) and not path.lower().endswith(".gif")
    return Source(path, path, relative, not is_photo and is_video(path))


def _is_media(path: str) -> bool:
    return is_image_name(path) or is_video(path)


def _pad_number(number: re.Match[str]) -> str:
    return number[0].zfill(_LONGEST_NUMBER)
