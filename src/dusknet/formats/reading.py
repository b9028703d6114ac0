"""Reading files: their bytes, and the text of cfg, .data, names, list and label files."""

import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from dusknet.errors import DusknetError, StrPath, describe_os_error
from dusknet.formats.overwrite import record_input

_LINE_END = re.compile(r"\r*\n|\r")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
UNDECODED = re.compile("[\udc80-\udcff]")
"""Matches the surrogates that Python substitutes for bytes that are not valid UTF-8."""
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_COMMENT = re.compile(r"^[#;].*|\s[#;].*")


class Line(NamedTuple):
    number: int
    text: str


def read_bytes(path: StrPath, any_content: bool = False, max_bytes: int | None = None) -> bytes:
    """Read a file or pipe. Raise on a web page or Git LFS pointer, unless `any_content` is set."""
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


def find_path(written: str, beside: Path) -> Path:
    """Resolve `written`, a path given inside the file `beside`, such as a line of train.txt.

    Try the working directory first, as Darknet does, and then the folder of `beside`. Then try both
    again with backslashes as separators. If no file exists, return a path anyway, without raising.
    """
    forward = written.replace("\\", "/")
    for spelling in written, forward:
        for path in (Path(spelling), beside.parent / spelling):
            if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
                return path
    return Path(forward)


def read_text(path: StrPath, max_bytes: int | None = None, *, keep_bom: bool = False) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file. Invalid UTF-8 bytes become surrogates (UNDECODED)."""
    data = read_bytes(path, max_bytes=max_bytes)
    encoding = json.detect_encoding(data).removesuffix("-sig") if keep_bom else None
    return decode_text(data, path, encoding)


def decode_text(data: bytes, path: StrPath, encoding: str | None = None) -> str:
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except LookupError:
        raise DusknetError(f"is in the unknown encoding {encoding}", path) from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        cause = "is not a text file" + (", since it holds a NUL character" if text else "")
        raise DusknetError(f"{cause}; are the arguments in the right order?", path)
    return text


def replace_undecoded(text: str) -> str:
    return UNDECODED.sub(REPLACEMENT, text)


def read_all_lines(path: StrPath, max_bytes: int | None = None) -> list[str]:
    return split_lines(read_text(path, max_bytes))


def split_lines(text: str) -> list[str]:
    """Return every line, stripped of surrounding whitespace. LF, CRLF and CR all end a line."""
    return [line.strip() for line in _LINE_END.split(text.translate(_INVISIBLE))]


def read_lines(path: StrPath) -> list[Line]:
    return parse_lines(read_text(path), path)


def parse_lines(text: str, path: StrPath) -> list[Line]:
    """Return the non-empty lines of a list of names or paths. Raise if one is not valid text."""
    lines = [Line(number, line) for number, line in enumerate(split_lines(text), 1) if line]
    for line in lines:
        check_decoded(line, path)
    return lines


def check_decoded(line: Line, path: StrPath) -> None:
    """Raise if the line is not valid UTF-8. Guessing another encoding could garble names."""
    if UNDECODED.search(line.text):
        shown = quote_excerpt(UNDECODED.sub("?", line.text))
        raise DusknetError(f"{shown} is not UTF-8 text; save the file as UTF-8", path, line.number)


def read_statements(path: StrPath, max_bytes: int | None = None) -> list[Line]:
    return parse_statements(read_text(path, max_bytes))


def parse_statements(text: str) -> list[Line]:
    """Return the non-empty lines, cutting off comments, which start at a word's leading # or ;."""
    lines = map(_strip_comment, split_lines(text))
    return [Line(number, line) for number, line in enumerate(lines, 1) if line]


def split_assignment(line: Line, path: StrPath) -> tuple[str, str]:
    check_decoded(line, path)
    key, equals, value = line.text.partition("=")
    if not equals or not key:
        cause = f"expected key=value, found {quote_excerpt(line.text)}"
        raise DusknetError(cause, path, line.number)
    return key.strip(), unquote(value.strip())


def unquote(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if quoted else text


def parse_number(text: str) -> float:
    number = float(text.replace("\N{MINUS SIGN}", "-"))
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def quote_excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _read_whole(path: StrPath, max_bytes: int | None) -> bytes:
    """Like `Path.read_bytes`, but with fewer system calls, and so fewer waits for the GIL."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = record_input(descriptor).st_size
        if max_bytes is not None and size > max_bytes:
            raise ValueError(f"it has {size} bytes, and the limit for such a file is {max_bytes}")
        data = os.read(descriptor, size)
        if 0 < size == len(data):
            return data
        # A pipe or a short read may leave more data, so read on to the end.
        with open(descriptor, "rb", closefd=False) as rest:
            return data + rest.read()
    finally:
        os.close(descriptor)


def _strip_comment(line: str) -> str:
    # The `in` tests are faster than the regex, and a data set has millions of label lines.
    return _COMMENT.sub("", line).strip() if "#" in line or ";" in line else line
