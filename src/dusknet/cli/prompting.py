"""The image or folder that a command names, or else those whose paths come on standard input."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper, UnsupportedOperation
from pathlib import Path
from time import perf_counter

from dusknet.errors import DusknetError
from dusknet.formats.files import find_path
from dusknet.formats.images import Pixels, read_image
from dusknet.formats.lists import read_images_in
from dusknet.formats.text import unquote, wide_encoding
from dusknet.notices import log, printable

PICTURES = Path("predictions")
"""Where the results for a folder go."""
_PROMPT = "Enter Image Path: "


def given_images(image: str | None) -> Iterator[tuple[str, Path, Pixels]]:
    """Each one's path as written and as found. Unreadable ones are an error only at the end."""
    unreadable = 0
    in_folder = _less_our_pictures(Path(image)) if image and is_folder(image) else []
    for name in in_folder or ([image] if image else _asked_for_paths()):
        path = find_path(name, beside=Path())
        try:
            pixels = read_image(path)
        except DusknetError as error:
            if image and not in_folder:
                raise
            log.warning(f"{error}; skipped")
            unreadable += 1
        else:
            yield name, path, pixels
    if unreadable:
        raise DusknetError(f"{unreadable} of the images could not be read")


def is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112  (Path.is_dir raises on an overlong name)


@contextmanager
def reporting_time(name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    print(f"{printable(name)}: Predicted in {1000 * (perf_counter() - start):f} milli-seconds.")


def _less_our_pictures(folder: Path) -> list[str]:
    images, ours = read_images_in(folder), PICTURES.absolute()
    return [*map(str, [each for each in images if ours not in each.absolute().parents] or images)]


def _asked_for_paths() -> Iterator[str]:
    print(_PROMPT, end="", flush=True)
    if isinstance(sys.stdin, TextIOWrapper) and isinstance(sys.stdin.buffer, BufferedReader):
        with suppress(UnsupportedOperation):  # it has been read from
            encoding = wide_encoding(sys.stdin.buffer.peek())
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    for line in sys.stdin:
        if name := unquote(line.strip().removeprefix("\ufeff")):
            yield name
        print(_PROMPT, end="", flush=True)
    print()
