"""The one text reader under cfg, .data, names, list and label files."""

import codecs
import math
import re
from typing import NamedTuple

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.files import read_bytes

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_END = re.compile(r"\r*\n|\r")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_COMMENT = re.compile(r"^[#;].*|\s[#;].*")


class Line(NamedTuple):
    number: int
    text: str


def read_all_lines(path: StrPath, most_bytes: int | None = None) -> list[str]:
    """Stripped, whatever the encoding and the line ending."""
    text = _decode(read_bytes(path, most=most_bytes), path).translate(_INVISIBLE)
    return [line.strip() for line in _LINE_END.split(text)]


def read_lines(path: StrPath) -> list[Line]:
    """The lines that hold anything."""
    return [Line(number, line) for number, line in enumerate(read_all_lines(path), 1) if line]


def read_statements(path: StrPath, most_bytes: int | None = None) -> list[Line]:
    """`read_lines` without comments: `#` or `;` at the start of a line or after a space."""
    lines = map(_uncommented, read_all_lines(path, most_bytes))
    return [Line(number, line) for number, line in enumerate(lines, 1) if line]


def split_assignment(line: Line, path: StrPath) -> tuple[str, str]:
    key, equals, value = line.text.partition("=")
    if not equals or not key:
        raise DusknetError(f"expected key=value, found {excerpt(line.text)}", path, line.number)
    return key.strip(), unquote(value.strip())


def unquote(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if quoted else text


def parse_number(text: str) -> float:
    """A finite number. Raises ValueError for anything else."""
    number = float(text.replace("\N{MINUS SIGN}", "-"))
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def wide_encoding(start: bytes) -> str | None:
    """The UTF-16 or UTF-32 that a text's first four bytes give away."""
    marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if marked is None and b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return marked


def _uncommented(line: str) -> str:
    """Label files have millions of lines and hardly a comment, so the pattern is spared them."""
    return _COMMENT.sub("", line).strip() if "#" in line or ";" in line else line


def _decode(data: bytes, path: StrPath) -> str:
    try:
        text = data.decode(wide_encoding(data) or "utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise DusknetError("is not a text file; are the arguments in the right order?", path)
    return text
