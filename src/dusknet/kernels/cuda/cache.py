"""What is slow to work out, kept on disk. A damaged or read-only cache only costs time."""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from dusknet.errors import DusknetError
from dusknet.formats.files import make_folder, write_atomically

_DIGEST_BYTES = 32


def cached(recipe: object, suffix: str, make: Callable[[], bytes]) -> bytes:
    """The `repr` of the recipe must hold everything that the result depends on."""
    path = _folder() / f"{sha256(repr(recipe).encode()).hexdigest()}{suffix}"
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    made = make()
    with suppress(DusknetError):
        make_folder(path.parent)
        with write_atomically(path) as file:
            file.write(sha256(made).digest() + made)
    return made


def _folder() -> Path:
    if chosen := os.environ.get("DUSKNET_CACHE"):
        return Path(chosen)
    # Unlike Path.home, this does not raise for a user who has no home.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "dusknet")
