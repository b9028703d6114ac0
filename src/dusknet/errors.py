"""The exception for bad input, and helpers that format error and warning messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from os import PathLike

StrPath = str | PathLike[str]


class DusknetError(Exception):
    """Something is wrong with a file, an option or an argument that dusknet was given."""

    def __init__(self, cause: str, path: StrPath | None = None, line: int | None = None) -> None:
        super().__init__(add_location(cause, path, line))


def add_location(cause: str, path: StrPath | None = None, line: int | None = None) -> str:
    """Prefix `cause` with `path:line:`, the form that editors and terminals turn into a link."""
    if path is None:
        return cause
    return f"{path}:{line}: {cause}" if line else f"{path}: {cause}"


def suggest_spelling(word: str, known: Iterable[str]) -> str:
    """Return a "did you mean" to append to a message, or "" if no known word is close."""
    close = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""


def describe_os_error(error: Exception) -> str:
    """Return the operating system's message without its error number and path."""
    return str(getattr(error, "strerror", None) or error).lower()
