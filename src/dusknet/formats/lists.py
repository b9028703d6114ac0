"""Files that list things: class names, image paths, class trees and tokens."""

import os
import re
from os.path import isfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.reading import (
    Line,
    find_path,
    parse_lines,
    quote_excerpt,
    read_lines,
    read_text,
    unquote,
)
from dusknet.log import WarningCounter, log, replace_controls, warn_once

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".ppm", ".pgm", ".gif"),
}
_NOT_IMAGES = (".txt", ".xml", ".json", ".db", ".ini", ".names", ".data", ".cache")
_SKIPPED_FOLDERS = ".", "__MACOSX", "@eaDir", "@__thumb", "$RECYCLE.BIN", "#recycle"
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|val|test)(?:ing|id|idation|idate|(?<=test)s)?"
    r"(?=(?:set|data|dataset|images?|imgs?|labels?)?(?![a-z]))"
)
Symbols = NDArray[np.uint8 | np.int32]


def read_names(path: StrPath, classes: int) -> list[str]:
    return parse_names(read_text(path), path, classes)


def parse_names(text: str, path: StrPath, classes: int) -> list[str]:
    names = [replace_controls(line.text) for line in parse_lines(text, path)]
    mismatch = f"has {len(names)} names, but the network has classes={classes}"
    if len(names) < classes:
        raise DusknetError(mismatch, path)
    if len(names) > classes:
        log.warning(add_location(f"{mismatch}; the first {classes} are used", path))
    return names[:classes]


class Entry(NamedTuple):
    """A line of an image list: its number, its text, and the path that the text resolves to."""

    line: int
    written: str
    image: Path


def list_files(folder: Path) -> list[Path]:
    """List the files in a folder and its subfolders, skipping hidden and system ones.

    Each folder is listed once. Symbolic links are followed last, so a folder that is reachable both
    directly and through a link is listed under its direct path.
    """
    files, visited = [], set()
    roots, top = [folder], folder.resolve()
    for root in roots:  # The loop appends each linked folder to `roots`.
        for parent, folders, names in os.walk(root, onerror=_warn_of_unreadable_folder):
            if (real := Path(parent).resolve()) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(_SKIPPED_FOLDERS))
            files += [Path(parent, name) for name in names if not name.startswith(".")]
            links = filter(Path.is_symlink, (Path(parent, name) for name in folders))
            # A link to an enclosing folder is a loop, and would bring in unrelated files.
            roots += [link for link in links if link.resolve() not in (*top.parents, *real.parents)]
    return sorted(files, key=lambda path: path.parts)


def list_images(source: StrPath) -> list[Path]:
    """Return the images that a list file names, or those in a folder and its subfolders."""
    path = Path(source)
    if not path.is_dir():
        return read_image_list(path)
    if images := [each for each in list_files(path) if is_image_name(each.name)]:
        return images
    raise DusknetError("holds no images", path)


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def parse_split_name(*names: str) -> str | None:
    """Return "train", "val" or "test", from the first of `names` that contains such a word."""
    return next((match[1] for name in names if (match := SPLIT_WORD.search(name.lower()))), None)


def read_image_list(path: Path) -> list[Path]:
    return [entry.image for entry in read_image_entries(path)]


def read_image_entries(path: Path) -> list[Entry]:
    """Read the entries of a list that name an existing image. Raise if most of them do not."""
    entries = read_entries(path)
    images = select_images(entries, path)
    if 2 * len(images) < len(entries):
        found = set(images)
        missing = [each for each in entries if each not in found and not _is_other_file(each.image)]
        check_few_missing([Line(each.line, each.written) for each in missing], len(images), path)
    return images


def check_few_missing(missing: list[Line], found: int, path: Path) -> None:
    """Raise if most of a list's images are missing, since the rest would give a poor result."""
    if len(missing) > found:
        share = f"{len(missing)} of its {len(missing) + found} images do not exist"
        raise DusknetError(f"{share}, such as {missing[0].text}", path, missing[0].number)


def read_entries(path: Path) -> list[Entry]:
    """Read every entry of an image list, whether or not the image exists."""
    lines = ((number, unquote(text)) for number, text in read_lines(path))
    return [Entry(number, written, find_path(written, beside=path)) for number, written in lines]


def select_images(entries: list[Entry], path: Path) -> list[Entry]:
    """Keep the entries that name an existing image. Warn about each entry that is dropped."""
    if not entries:
        raise DusknetError("lists no images", path)
    images, problems = [], []
    for entry in entries:
        number, text, image = entry
        if _is_other_file(image):
            problems.append(("entries that are not images", f"{text} is not an image", number))
        elif not isfile(image):  # noqa: PTH113  (Path.is_file raises on an overlong name)
            problems.append(("missing images", f"{text} does not exist", number))
        else:
            images.append(entry)
    if not images:
        _, cause, number = problems[0]
        raise DusknetError(f"{cause}, and no other line names an image that does", path, number)
    line, written, first = images[0]
    if isfile(other := path.parent / written) and not other.samefile(first):  # noqa: PTH113
        cause = f"{written} is taken from the working directory, although {other} exists too"
        log.warning(add_location(cause, path, line))
    with WarningCounter() as warnings:
        for topic, cause, number in problems:
            warnings.warn(topic, add_location(f"{cause}; skipped", path, number))
    return images


def parse_tree(tree: str, path: StrPath, classes: int) -> list[int]:
    """Parse a class tree, and return the index of each class's parent, or -1 for a root."""
    # The file should list each parent before its children, and siblings on adjacent lines.
    parents: list[int] = []
    for number, text in parse_lines(tree, path):
        word = text.split()[-1]
        if word != "-1" and not (word.isdecimal() and int(word) < len(parents)):
            cause = "expected a name and the number of an earlier class"
            raise DusknetError(f"{cause}, found {quote_excerpt(text)}", path, number)
        parents.append(int(word))
    if len(parents) != classes:
        raise DusknetError(f"has {len(parents)} classes, but the layer has {classes}", path)
    return parents


def parse_symbols(data: bytes, symbols: int, path: StrPath) -> Symbols:
    values = np.frombuffer(data, np.uint8)
    if len(wrong := np.flatnonzero(values >= symbols)):
        cause = f"has the byte {values[wrong[0]]}, but the network has only inputs={symbols}"
        raise DusknetError(cause, path, data.count(b"\n", 0, wrong[0]) + 1)
    return values


def read_tokenized(path: StrPath, symbols: int) -> Symbols:
    """Read a file of integer token ids that are separated by whitespace."""
    tokens = []
    for number, text in read_lines(path):
        for word in text.split():
            if not (word.isdecimal() and len(word) < 10 and int(word) < symbols):
                cause = f"expected a number below inputs={symbols}, found {quote_excerpt(word)}"
                raise DusknetError(cause, path, number)
            tokens.append(int(word))
    return np.array(tokens, np.int32)


def _is_other_file(path: Path) -> bool:
    return path.suffix.lower() in _NOT_IMAGES or path.name.startswith(("._", ".DS_Store"))


def _warn_of_unreadable_folder(error: OSError) -> None:
    warn_once(add_location(f"cannot be searched: {error.strerror}; skipped", error.filename))
