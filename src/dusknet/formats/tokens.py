"""A recurrent network's text, as the numbers of its symbols."""

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.text import quote_excerpt, read_lines

Symbols = NDArray[np.uint8 | np.int32]


def bytes_as_symbols(data: bytes, symbols: int, path: StrPath) -> Symbols:
    values = np.frombuffer(data, np.uint8)
    if len(wrong := np.flatnonzero(values >= symbols)):
        cause = f"has the byte {values[wrong[0]]}, but the network has only inputs={symbols}"
        raise DusknetError(cause, path, data.count(b"\n", 0, wrong[0]) + 1)
    return values


def read_tokenized(path: StrPath, symbols: int) -> Symbols:
    """Numbers with spaces or line ends between them."""
    tokens = []
    for number, text in read_lines(path):
        for word in text.split():
            if not (word.isdecimal() and len(word) < 10 and int(word) < symbols):
                cause = f"expected a number below inputs={symbols}, found {quote_excerpt(word)}"
                raise DusknetError(cause, path, number)
            tokens.append(int(word))
    return np.array(tokens, np.int32)
