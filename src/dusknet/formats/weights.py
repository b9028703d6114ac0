"""Darknet's .weights file: a short header, then floats whose layout only the cfg describes."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.packed import MAGIC, Record, parse_packed
from dusknet.formats.reading import read_bytes
from dusknet.formats.writing import write_atomically

_VERSION = struct.Struct("<3i")
_SEEN_32, _SEEN_64 = struct.Struct("<I"), struct.Struct("<Q")
_MAJOR, _MINOR, _ALEXEYABS_REVISION = 0, 2, 5
_SIGNATURE_BYTES = 512
# Loaded as Darknet's weights, such a file would only be reported to have the wrong size.
_OTHER_FORMATS = {
    "a PyTorch checkpoint": rb"PK\x03\x04.{26}[^\0]{0,255}\.pkl|\x80\x02\x8a\x0al\xfc\x9c",
    "a Keras model": rb"\x89HDF\r\n|PK\x03\x04.{26}(metadata|config)\.json",
    "an ONNX model": rb"\x08[\x01-\x1f](\x12.[ -~]{2}|\x12\0|[\x3a\x42].{1,5}[\n\x10])",
    "a TensorFlow Lite model": rb".{4}TFL3",
    "a safetensors file under another name": rb'.{4}\0{4}\{"',
    "a Python pickle": rb"\x80[\x04\x05]\x95|\x80[\x02\x03][}\]c]",
    "a zip archive": rb"PK\x03\x04",
}


@dataclass(frozen=True)
class Weights:
    values: NDArray[np.float32]
    seen: int
    """The number of images that training has seen."""
    header_bytes: int = _VERSION.size + _SEEN_64.size
    transposed: bool = False
    """Whether [connected] weights are stored transposed, as in files with no version number."""
    records: list[Record] | None = None
    """For a packed file, the records that `values` was unpacked from. Otherwise None."""
    from_alexeyab: bool = True
    """Whether the header has the revision number that only AlexeyAB's Darknet writes."""

    def count_bytes(self, floats: int) -> int:
        return self.header_bytes + 4 * floats


def read_weights(path: StrPath) -> tuple[Weights, int]:
    """Read a .weights file or a packed one. Return its contents and its size in bytes."""
    data = read_bytes(path)
    return parse_weights(data, path), len(data)


def refuse_foreign_model(path: StrPath) -> None:
    """Raise if a file is another framework's model. Call this when it has failed as a cfg."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():  # A pipe cannot be read again.
            with Path(path).open("rb") as file:
                _refuse_signature(file.read(_SIGNATURE_BYTES), path)


def parse_weights(data: bytes, path: StrPath) -> Weights:
    if data.startswith(MAGIC):
        records, seen = parse_packed(data, path)
        parts = [np.empty(0, np.float32), *(record.values.ravel() for record in records)]
        return Weights(np.concatenate(parts), seen, records=records)
    _refuse_signature(data, path)
    try:
        major, minor, revision = _VERSION.unpack_from(data)
        unversioned = major > 1000 or minor > 1000
        counter = _SEEN_64 if major * 10 + minor >= 2 and not unversioned else _SEEN_32
        (seen,) = counter.unpack_from(data, _VERSION.size)
    except struct.error:
        raise DusknetError(f"has only {len(data)} bytes, too few for weights", path) from None
    start = _VERSION.size + counter.size
    values = np.frombuffer(data, "<f4", (len(data) - start) // 4, start)
    is_alexeyab = revision == _ALEXEYABS_REVISION and not unversioned
    return Weights(values, seen, start, unversioned, from_alexeyab=is_alexeyab)


def write_weights(path: StrPath, weights: Weights) -> None:
    with write_atomically(path) as file:
        file.writelines(serialize_weights(weights))


def serialize_weights(weights: Weights) -> tuple[bytes, memoryview]:
    revision = _ALEXEYABS_REVISION if weights.from_alexeyab else 0
    header = _VERSION.pack(_MAJOR, _MINOR, revision) + _SEEN_64.pack(weights.seen)
    return header, weights.values.astype("<f4", copy=False).data


def _refuse_signature(data: bytes, path: StrPath) -> None:
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise DusknetError(f"is {name}; only Darknet's and dusknet's files can be loaded", path)
