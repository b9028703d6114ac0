"""Files with one entry a line: class names and image paths."""

import os
from pathlib import Path
from typing import NamedTuple

from dusknet.errors import DusknetError, StrPath, located
from dusknet.formats.files import find_path
from dusknet.formats.text import read_lines, unquote
from dusknet.notices import Tally, log, printable

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".gif"),
}
_NOT_IMAGES = (".txt", ".xml", ".json", ".db", ".ini", ".names", ".data", ".cache")


def read_names(path: StrPath, classes: int) -> list[str]:
    names = [printable(line.text) for line in read_lines(path)]
    mismatch = f"has {len(names)} names, but the network has classes={classes}"
    if len(names) < classes:
        raise DusknetError(mismatch, path)
    if len(names) > classes:
        log.warning(located(f"{mismatch}; the first {classes} are used", path))
    return names[:classes]


class Entry(NamedTuple):
    line: int
    written: str
    image: Path


def files_in(folder: Path) -> list[Path]:
    """In the folder and below it, without what is hidden or an archiver's leftovers."""
    files = []
    for home, folders, names in os.walk(folder):
        folders[:] = (name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(home, name) for name in names if not name.startswith(".")]
    return sorted(files)


def read_images_in(source: StrPath) -> list[Path]:
    """The images of a list, or those in a folder and below it."""
    path = Path(source)
    if not path.is_dir():
        return read_image_list(path)
    if images := [each for each in files_in(path) if each.suffix.lower() in _IMAGE_SUFFIXES]:
        return images
    raise DusknetError("holds no images", path)


def read_image_list(path: Path) -> list[Path]:
    return [entry.image for entry in read_image_entries(path)]


def read_image_entries(path: Path) -> list[Entry]:
    """The listed images that exist. Every other entry is warned of."""
    lines = read_lines(path)
    if not lines:
        raise DusknetError("lists no images", path)
    images, problems = [], []
    for number, text in lines:
        image = find_path(unquote(text), beside=path)
        if image.suffix.lower() in _NOT_IMAGES or image.name.startswith(("._", ".DS_Store")):
            problems.append(("entries that are not images", f"{text} is not an image", number))
        elif not _is_file(image):
            problems.append(("missing images", f"{text} does not exist", number))
        else:
            images.append(Entry(number, unquote(text), image))
    if not images:
        _, cause, number = problems[0]
        raise DusknetError(f"{cause}, and no other line names an image that does", path, number)
    line, written, first = images[0]
    if _is_file(twin := path.parent / written) and not twin.samefile(first):
        cause = f"{written} is taken from the working directory, although {twin} exists too"
        log.warning(located(cause, path, line))
    with Tally() as tally:
        for kind, cause, number in problems:
            tally.warn(kind, located(f"{cause}; skipped", path, number))
    return images


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # an overlong name, say
        return False
